#include "backends/cuda/probes.h"

#include <cstring>

#include "backends/cuda/kernels/args.h"
#include "base/random.h"
#include "base/stopwatch.h"

namespace isoline::backends::cuda {
namespace {

// Exponents spread widely enough that terms are cut, and a fifth of the numbers are zero.
std::vector<MmaFragments> probe_inputs(DType type) {
  const RandomStream random(static_cast<uint64_t>(type));
  uint64_t counter = 0;
  const auto number = [&] {
    const uint64_t bits = random.bits(counter++);
    const auto fraction = static_cast<float>(2 * random.uniform(counter++) - 1);
    return bits % 5 == 0 ? 0 : std::ldexp(fraction, static_cast<int>(bits >> 8U & 15U) - 8);
  };
  const auto fill = [&](std::span<uint16_t> elements) {
    for (uint16_t& element : elements) {
      const float x = number();
      narrow({&x, 1}, type, reinterpret_cast<std::byte*>(&element));
    }
  };
  std::vector<MmaFragments> warps(8);
  for (MmaFragments& warp : warps) {
    for (int lane = 0; lane < 32; ++lane) {
      fill(warp.a[lane]);
      fill(warp.b[lane]);
      for (float& sum : warp.c[lane]) sum = 256 * number();
    }
  }
  // Attention counts on this: hidden keys, with weights of zero, leave a sum as it is.
  std::memset(warps[0].a, 0, sizeof warps[0].a);
  return warps;
}

// Does twice the work until it takes long enough to time, or reaches `most`.
double best_rate(const Stream& stream, size_t most, const std::function<double(size_t)>& launch) {
  constexpr double kLongEnough = 0.02;
  double best = 0;
  for (size_t size = 1, repeats = 0; repeats < 3;) {
    const Stopwatch stopwatch;
    const double work = launch(size);
    stream.wait();
    const double seconds = stopwatch.seconds();
    best = std::max(best, work / seconds);
    if (seconds > kLongEnough || 2 * size > most) {
      ++repeats;
    } else {
      size *= 2;
    }
  }
  return best;
}

}  // namespace

void multiply_on_gpu(const Stream& stream, DType type, std::span<MmaFragments> warps,
                     bool uses_wgmma) {
  const auto gathered = [&](auto member) {
    constexpr size_t kBytes = sizeof(MmaFragments{}.*member);
    Buffer buffer = stream.gpu().allocate(warps.size() * kBytes);
    for (size_t i = 0; i < warps.size(); ++i) {
      stream.upload(buffer.get() + i * kBytes, std::as_bytes(std::span(warps[i].*member)));
    }
    return buffer;
  };
  const Buffer a = gathered(&MmaFragments::a);
  const Buffer b = gathered(&MmaFragments::b);
  const Buffer c = gathered(&MmaFragments::c);
  stream.launch(uses_wgmma ? fmt::format("probe_wgmma_{}", name_of(type)) : "probe_mma",
                {warps.size(), 1, uses_wgmma ? 128U : 32U, kWgmmaProbeBytes},
                MmaProbeArgs{a.get(), b.get(), c.get(), type});
  for (size_t i = 0; i < warps.size(); ++i) {
    stream.download(std::as_writable_bytes(std::span(warps[i].c)), c.get() + i * sizeof warps[i].c);
  }
  stream.wait();
}

const TensorCoreClass* probe_tensor_cores(const Stream& stream) {
  std::vector<const TensorCoreClass*> fitting{&kAmpereClass, &kHopperClass};
  for (const DType type : {DType::kBf16, DType::kF16}) {
    std::vector<MmaFragments> actual = probe_inputs(type);
    multiply_on_gpu(stream, type, actual);
    std::erase_if(fitting, [&](const TensorCoreClass* cores) {
      std::vector<MmaFragments> expected = probe_inputs(type);
      for (MmaFragments& warp : expected) multiply_as_tensor_cores(*cores, type, warp);
      return !std::ranges::equal(std::as_bytes(std::span(actual)),
                                 std::as_bytes(std::span(expected)));
    });
  }
  return fitting.empty() ? nullptr : fitting[0];
}

Limits measure_gpu(const Stream& stream, bool uses_wgmma) {
  constexpr size_t kMiB = size_t{1} << 20U;
  constexpr size_t kFlopsPerWarp = size_t{2} * 16 * 8 * 16;
  const size_t most_mib = std::clamp<size_t>(stream.gpu().memory().free / 2 / kMiB, 1, 2048);
  const Buffer memory = stream.gpu().allocate(most_mib * kMiB);
  const LaunchShape shape{1, 8 * stream.gpu().shape().multiprocessors, kRateProbeThreads,
                          kWgmmaProbeBytes};
  // Each size is read whole, and only the last counts: a smaller one may lie in the L2 cache.
  size_t mib = 1;
  const auto read = [&](size_t size) {
    mib = size;
    stream.launch("probe_bandwidth", shape, RateProbeArgs{memory.get(), size * kMiB});
    return static_cast<double>(size * kMiB);
  };
  best_rate(stream, most_mib, read);
  const auto multiply = [&](size_t rounds) {
    stream.launch(uses_wgmma ? "probe_wgmma_rate" : "probe_mma_rate", shape,
                  RateProbeArgs{memory.get(), 0, static_cast<uint32_t>(rounds)});
    const size_t warps = shape.grid_y * kRateProbeThreads / 32;
    return static_cast<double>(warps * rounds * kRateProbeChains * kFlopsPerWarp);
  };
  return {.bytes_per_second = best_rate(stream, 1, [&](size_t /*size*/) { return read(mib); }),
          .flops = best_rate(stream, SIZE_MAX, multiply)};
}

}  // namespace isoline::backends::cuda
