#include "backends/sharded/backend.h"

#include "backends/sharded/whole_trace.h"
#include "backends/sharded/worker_group.h"
#include "graph/select_early.h"

namespace isoline::backends::sharded {
namespace {

// Adapters whose handles are gone. The ranks hear of them with the next step or load, so that
// letting go of one never waits.
class Forgotten {
 public:
  void add(AdapterId id) {
    const std::lock_guard lock(mutex_);
    ids_.push_back(id);
  }

  std::vector<AdapterId> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(ids_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<AdapterId> ids_;
};

class ShardedBackend final : public Backend {
 public:
  ShardedBackend(const graph::Graph& graph, const Team& team)
      : graph_(graph::select_early(graph)),
        groups_(graph::fuse(graph_)),
        feature_width_(feature_width(graph_)),
        layout_(team.layout),
        workers_(std::make_unique<WorkerGroup>(graph_, team)),
        kernel_(fmt::format("{} ranks'", layout_.ranks())) {}

  MatrixView run(const Step& step, const Observer& observer) override {
    if (!observer) return run_under(TraceLevel::kNone, step, {});
    WholeTrace trace(graph_, groups_, rounding(), kernel_, observer);
    const MatrixView logits = run_under(TraceLevel::kAllValues, step,
                                        {.take_values = std::bind_front(&WholeTrace::add, &trace)});
    trace.finish();
    return logits;
  }

  MatrixView run_watched(const Step& step, const Observer& watcher) override {
    return run_under(TraceLevel::kLeadersGroups, step, {.see_group = watcher});
  }

  ThreadPool* own_pool() override { return &workers_->leader().pool(); }

  Matrix hidden(const Step& step) const override {
    return workers_->leader().backend().hidden(step);
  }

  std::shared_ptr<const LoadedAdapter> load(const graph::Adapter& adapter) const override {
    const std::shared_ptr<AdapterHandle> handle(new AdapterHandle,
                                                [forgotten = forgotten_](AdapterHandle* gone) {
                                                  forgotten->add(gone->id);
                                                  delete gone;
                                                });
    handle->id = ++last_id_;
    workers_->load(handle->id, adapter, forgotten_->take());
    return handle;
  }

  size_t block_bytes() const override { return workers_->block_bytes(); }
  void export_block(BlockId block, std::span<std::byte> out) const override {
    workers_->export_block(block, out);
  }
  void import_block(BlockId block, std::span<const std::byte> bytes) override {
    workers_->import_block(block, bytes);
  }

  void prefault_block(BlockId block) override { workers_->prefault_block(block); }

  Capacity adjust(const Capacity& planned) const override {
    return workers_->leader().backend().adjust(planned);
  }
  std::vector<std::string> buckets() const override {
    return workers_->leader().backend().buckets();
  }
  void check_kernel_variants() override { workers_->leader().backend().check_kernel_variants(); }
  std::optional<Limits> measure_limits() override {
    return workers_->leader().backend().measure_limits();
  }
  Rounding rounding() const override { return workers_->leader().backend().rounding(); }

  std::string describe() const override {
    return fmt::format("{}, {} ranks{}", workers_->leader().backend().describe(), layout_.ranks(),
                       layout_.pipeline > 1 ? fmt::format(" in {} stages", layout_.pipeline) : "");
  }

 private:
  MatrixView run_under(TraceLevel level, const Step& step, const Rank::TraceSink& sink) {
    message_.clear();
    write_step(step, feature_width_, message_.put(level).put_all(forgotten_->take()));
    return side_by_side(workers_->run(message_.bytes(), sink), step.outputs.size());
  }

  MatrixView side_by_side(Messages shares, size_t rows) {
    const size_t width = graph_.values[graph_.logits].width;
    size_t bytes = 0;
    for (const collective::Bytes share : shares) bytes += share.size();
    if (bytes != rows * width * sizeof(float)) fail("the ranks' logits do not add up");

    logits_.resize(std::max(logits_.size(), rows * width));
    own_pool()->for_each(rows, [&](size_t row, size_t /*thread*/) {
      auto* out = reinterpret_cast<std::byte*>(&logits_[row * width]);
      for (const collective::Bytes share : shares) {
        const size_t size = share.size() / rows;
        out = std::ranges::copy(share.subspan(row * size, size), out).out;
      }
    });
    return {logits_.data(), rows, width, width};
  }

  graph::Graph graph_;
  std::vector<graph::Group> groups_;
  size_t feature_width_;
  graph::Layout layout_;
  std::unique_ptr<WorkerGroup> workers_;
  std::string kernel_;
  std::shared_ptr<Forgotten> forgotten_ = std::make_shared<Forgotten>();
  mutable std::atomic<AdapterId> last_id_ = kNoAdapter;
  collective::Writer message_;
  std::vector<float> logits_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const Team& team) {
  return std::make_unique<ShardedBackend>(graph, team);
}

}  // namespace isoline::backends::sharded
