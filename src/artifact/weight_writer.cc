#include "artifact/weight_writer.h"

#include <algorithm>
#include <cstring>
#include <future>

#include "artifact/file_writer.h"
#include "artifact/weight_index.h"
#include "backends/cpu/packed_weights.h"
#include "base/error.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/stopwatch.h"
#include "checkpoint/file_names.h"

namespace isoline::artifact {
namespace {

using checkpoint::PanelLayout;
using checkpoint::Weight;

constexpr size_t kBatchBytesPerThread = size_t{16} << 20U;
constexpr double kSecondsBetweenReports = 10;

// Fills a stretch of a file, which starts out as zeros.
struct Job {
  size_t bytes;
  std::function<void(std::byte* out)> fill;
  const Weight* begins = nullptr;  // The matrix that it is the first job of,
  const Weight* ends = nullptr;    // or the last.
};

Job copy_of(std::function<std::span<const std::byte>()> source, size_t bytes) {
  return {bytes, [source = std::move(source), bytes](std::byte* out) {
            std::memcpy(out, source().data(), bytes);
          }};
}

DType stored_type(const Weight& matrix, const PackingPlan& plan) {
  return matrix.quantization() ? DType::kF32 : plan.rounding.value_or(matrix.dtype());
}

// Decides where everything goes.
class Planner {
 public:
  explicit Planner(const PackingPlan& plan) : file_bytes_(plan.file_bytes) {
    for (const Weight& matrix : plan.matrices) add_matrix(matrix, stored_type(matrix, plan));
    for (const auto& [name, weight] : plan.rest.weights) add_rows(weight);
    index.cache_scales = plan.rest.cache_scales;
  }

  WeightIndex index;
  std::vector<std::vector<Job>> files;
  size_t bytes = 0;

 private:
  void add_matrix(const Weight& matrix, DType dtype) {
    using backends::cpu::kChannelsAtOnce;
    const PanelLayout layout = backends::cpu::layout_of(matrix, dtype);
    std::vector<Job> jobs;
    for (size_t first = 0; first < matrix.rows(); first += kChannelsAtOnce) {
      const size_t count = std::min(kChannelsAtOnce, matrix.rows() - first);
      jobs.push_back({ceil_div(count, layout.panel_rows) * layout.panel_bytes,
                      [&matrix, dtype, first, count](std::byte* out) {
                        backends::cpu::pack_rows(matrix, dtype, {first, count}, out);
                      }});
    }
    jobs.front().begins = jobs.back().ends = &matrix;
    Entry entry{matrix.name(), form_of(matrix, dtype, layout), matrix.rows(), place(jobs)};
    if (const auto& format = matrix.quantization()) {
      const size_t size = matrix.columns() * sizeof(float);
      if (const auto& groups = format->reordering) {
        entry.groups = place({copy_of([groups] { return as_bytes(std::span(*groups)); }, size)});
      }
      if (const auto& factors = format->column_factors) {
        const auto values = [factors] { return as_bytes(std::span(factors->get())); };
        if (!tables_.contains(factors)) tables_[factors] = place({copy_of(values, size)});
        entry.column_factors = tables_[factors];
      }
    }
    index.entries.push_back(std::move(entry));
  }

  void add_rows(const Weight& weight) {
    const size_t size = size_of(weight.dtype());
    PanelLayout layout{.panel_bytes = weight.columns() * size};
    layout.values.by_index = {{0, 8 * size}};
    const auto fill = [&weight](std::byte* out) {
      std::vector<std::byte> rows;
      weight.read_rows(0, weight.rows(), weight.dtype(), rows);
      std::ranges::copy(rows, out);
    };
    const size_t form = form_of(weight, weight.dtype(), layout);
    const Address address = place({{weight.bytes(), fill}});
    index.entries.push_back({weight.name(), form, weight.rows(), address});
  }

  size_t form_of(const Weight& weight, DType dtype, const PanelLayout& layout) {
    Form form{weight.columns(), dtype, weight.quantization(), layout};
    const auto traits = [](const Form& each) {
      const checkpoint::Quantization format =
          each.quantization.value_or(checkpoint::Quantization{});
      return std::tuple(each.columns, each.dtype, format.code, format.group, format.scale_type,
                        format.is_rotated);
    };
    const auto known = std::ranges::find_if(index.forms, [&](const Form& other) {
      return other.layout == layout && traits(other) == traits(form);
    });
    const size_t position = known - index.forms.begin();
    if (position == index.forms.size()) index.forms.push_back(std::move(form));
    return position;
  }

  Address place(std::vector<Job> jobs) {
    jobs.back().bytes = round_up(jobs.back().bytes, kAlignment);
    size_t size = 0;
    for (const Job& job : jobs) size += job.bytes;
    if (files.empty() || (offset_ > 0 && offset_ + size > file_bytes_)) {
      files.emplace_back();
      offset_ = 0;
    }
    std::ranges::move(jobs, std::back_inserter(files.back()));
    bytes += size;
    return {files.size() - 1, std::exchange(offset_, offset_ + size)};
  }

  size_t file_bytes_;
  size_t offset_ = 0;
  std::map<checkpoint::ColumnFactors, Address> tables_;
};

std::span<const Job> first_batch(std::span<const Job> jobs, size_t threads) {
  size_t count = 0;
  for (size_t bytes = 0; count < jobs.size() && bytes < threads * kBatchBytesPerThread; ++count) {
    bytes += jobs[count].bytes;
  }
  return jobs.first(count);
}

// While a batch is filled, the one before it is written and the one after it is announced.
FileRecord write_file(const PackingPlan& plan, std::span<const Job> jobs, FileWriter writer,
                      ThreadPool& pool, const std::function<void(size_t bytes)>& on_progress) {
  const auto announce = [&] {
    for (const Job& job : first_batch(jobs, pool.size())) {
      if (job.begins != nullptr && plan.before_reading) plan.before_reading(*job.begins);
    }
  };
  std::vector<std::byte> filling;
  std::vector<std::byte> filled;
  std::span<const std::byte> ready;
  for (announce(); !jobs.empty();) {
    const std::span<const Job> batch = first_batch(jobs, pool.size());
    jobs = jobs.subspan(batch.size());
    std::vector<size_t> starts{0};
    for (const Job& job : batch) starts.push_back(starts.back() + job.bytes);
    if (filling.size() < starts.back()) filling.resize(starts.back());

    std::future<void> ahead = std::async(std::launch::async, announce);
    pool.for_each(starts.size(), [&](size_t task, size_t /*thread*/) {
      if (task == 0) return writer.append(ready);
      std::memset(&filling[starts[task - 1]], 0, batch[task - 1].bytes);
      batch[task - 1].fill(&filling[starts[task - 1]]);
    });
    ahead.get();
    for (const Job& job : batch) {
      if (job.ends != nullptr && plan.after_reading) plan.after_reading(*job.ends);
    }
    std::swap(filling, filled);
    ready = std::span(filled).first(starts.back());
    on_progress(ready.size());
  }
  writer.append(ready);
  return writer.finish();
}

}  // namespace

size_t oldest_format_for(const PackingPlan& plan) {
  const auto needs_second = [](const Weight& matrix) {
    const auto& format = matrix.quantization();
    return format && (format->code > checkpoint::Code::kE4m3 || format->has_offsets ||
                      format->scale_type == DType::kE8m0 ||
                      (format->reordering && !is_integer(format->code)));
  };
  const auto needs_third = [](const Weight& matrix) {
    return matrix.quantization() && matrix.quantization()->is_rotated;
  };
  if (std::ranges::any_of(plan.matrices, needs_third)) return 3;
  return std::ranges::any_of(plan.matrices, needs_second) ? 2 : 1;
}

FileRecords write_weights(const PackingPlan& plan, const StagingDir& staging, ThreadPool& pool) {
  Planner planner(plan);
  if (const size_t room = std::filesystem::space(staging.folder()).available;
      planner.bytes > room) {
    fail("the weights take {}, and the disk has room for {}", format_bytes(planner.bytes),
         format_bytes(room));
  }
  Stopwatch silence;
  size_t done = 0;
  const auto report = [&](size_t bytes) {
    done += bytes;
    if (silence.seconds() < kSecondsBetweenReports) return;
    log::info("written {} of {}", format_bytes(done), format_bytes(planner.bytes));
    silence = {};
  };
  FileRecords records;
  for (size_t i = 0; i < planner.files.size(); ++i) {
    records[weight_file(i)] = write_file(plan, planner.files[i],
                                         FileWriter(staging.create(weight_file(i))), pool, report);
  }

  for (size_t i = 0; i < plan.matrices.size(); ++i) {
    const Weight& matrix = plan.matrices[i];
    if (!matrix.quantization() || !matrix.quantization()->has_factors) continue;
    planner.index.entries[i].divisor = matrix.read_codes(std::array{size_t{0}}).divisor;
  }
  const std::string text = planner.index.text();
  staging.create(checkpoint::kLayoutsFile)->append(text);
  records[checkpoint::kLayoutsFile] = {text.size(), checksum_of(text)};
  return records;
}

void check_written(const PackingPlan& plan, const checkpoint::Catalog& written, ThreadPool& pool) {
  constexpr size_t kStride = 251;  // Prime, and less than a job's rows, so it visits every lane.
  std::vector<std::pair<const Weight*, DType>> weights;
  for (const Weight& matrix : plan.matrices)
    weights.emplace_back(&matrix, stored_type(matrix, plan));
  for (const auto& [name, weight] : plan.rest.weights)
    weights.emplace_back(&weight, weight.dtype());
  pool.for_each(weights.size(), [&](size_t i, size_t /*thread*/) {
    const auto [weight, dtype] = weights[i];
    std::vector<size_t> rows;
    for (size_t row = i % kStride; row + 1 < weight->rows(); row += kStride) rows.push_back(row);
    rows.push_back(weight->rows() - 1);
    const auto stored = [&, dtype = dtype](const Weight& from) {
      std::vector<std::byte> bytes(rows.size() * from.columns() * size_of(dtype));
      narrow(from.read_rows(rows).values(), dtype, bytes.data());
      return bytes;
    };
    if (stored(*weight) != stored(written.weights.at(weight->name()))) {
      fail("{} does not read back as it is in the checkpoint", weight->name());
    }
  });
}

}  // namespace isoline::artifact
