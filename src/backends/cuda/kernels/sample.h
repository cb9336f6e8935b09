#pragma once

#include "backends/cuda/kernels/numbers.h"

// Gives what backends::Sampler does, for one row in each block. Its masses are integers, so the
// order in which threads add them does not matter.
namespace isoline::backends::cuda::kernels {

class RowSampler {
 public:
  ISOLINE_DEVICE explicit RowSampler(const SampleArgs& args)
      : args_(args),
        spec_(args.rows + block_x()),
        out_(args.out + block_x()),
        size_(args.vocabulary_size),
        raw_(floats_of(args.logits, load(&spec_->row))) {}

  ISOLINE_DEVICE void run() {
    const uint64_t best = best_of</*kMustBeFinite=*/true>(raw_);
    const bool is_finite = best != ~uint64_t{0};
    int32_t token = is_finite ? load(&spec_->given) : -1;
    if (is_finite && load(&spec_->draws) != 0) token = choose(best);
    if (thread_index() == 0) {
      store(&out_->is_finite, is_finite ? 1U : 0U);
      store(&out_->token, token);
      store(args_.tokens + block_x(), token);
    }
    candidates_ = kNoIndex;
    if (token >= 0 && load(&spec_->logprobs) != kNoIndex) score(token, best);
  }

 private:
  static constexpr uint32_t kBins = 256;
  static constexpr uint32_t kWarpsAt = 8 * kBins;  // A uint64_t for each warp.
  static constexpr uint32_t kCountAt = kWarpsAt + 8 * kWarpSize;
  static constexpr float kLargestFloat = 0x1.FFFFFEp127F;

  ISOLINE_DEVICE static int32_t token_in(uint64_t key) { return ~static_cast<int32_t>(key); }
  ISOLINE_DEVICE static uint64_t mass_of(float weight) {
    return static_cast<uint64_t>(static_cast<int64_t>(weight * 0x1p38F));
  }
  ISOLINE_DEVICE static uint32_t warp_count() { return thread_count() / kWarpSize; }

  // Calls use(first token, logits), with `filler` after the last token. One SM reads the whole row,
  // so each thread asks for several quads before it waits for any.
  template <typename Use>
  ISOLINE_DEVICE void for_each_quad(const float* logits, float filler, Use use) const {
    constexpr uint32_t kBatch = 4;
    const uint32_t whole = size_ / 4 * 4;
    const uint32_t step = 4 * thread_count();
    ISOLINE_NO_UNROLL
    for (uint32_t first = 4 * thread_index(); first < size_; first += kBatch * step) {
      Floats4 quads[kBatch];
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        quads[i] = load_as<Floats4>(logits + smaller(first + i * step, (size_ - 1) / 4 * 4));
      }
      if (first + (kBatch - 1) * step >= whole) {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 4 * kBatch; ++i) {
          if (first + i / 4 * step + i % 4 >= size_) quads[i / 4][i % 4] = filler;
        }
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) use(first + i * step, quads[i]);
    }
  }

  // Calls use(token, logit); for only the candidates, once there is a list of them.
  template <typename Use>
  ISOLINE_DEVICE void for_each_token(const float* logits, Use use) const {
    if (candidates_ != kNoIndex) {
      ISOLINE_NO_UNROLL
      for (uint32_t i = thread_index(); i < candidates_; i += thread_count()) {
        const auto token = load_shared<uint32_t>(kSampleFixedSharedBytes + 4 * i);
        use(token, load(logits + token));
      }
      return;
    }
    for_each_quad(logits, 0, [&](uint32_t first, const Floats4& quad) {
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) {
        if (first + e < size_) use(first + e, quad[e]);
      }
    });
  }

  // The rank_key of the first of the largest logits; or all ones, for a logit that should be finite
  // and is not.
  template <bool kMustBeFinite>
  ISOLINE_DEVICE uint64_t best_of(const float* logits) const {
    float max = -kInfinity;
    uint32_t token = 4 * thread_index();
    float zero = 0;
    const float filler = kMustBeFinite ? -kLargestFloat : -kInfinity;
    for_each_quad(logits, filler, [&](uint32_t first, const Floats4& quad) {
      const float own = fmaxf(fmaxf(quad[0], quad[1]), fmaxf(quad[2], quad[3]));
      token = own > max ? first : token;
      max = fmaxf(max, own);
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4 && kMustBeFinite; ++e) zero = fmaf(quad[e], 0, zero);
    });
    uint64_t own = zero == 0 ? 0 : ~uint64_t{0};
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) {
      if (token + e < size_) own = larger(own, rank_key(load(logits + token + e), token + e));
    }
    return across_threads(own, [](uint64_t a, uint64_t b) { return larger(a, b); });
  }

  // Lists the tokens that may still be drawn, if they fit, so that later passes are short.
  template <typename IsCandidate>
  ISOLINE_DEVICE void list_candidates(const float* logits, IsCandidate is_candidate) {
    if (candidates_ != kNoIndex) return;
    const uint32_t room = kCandidatesPerThread * thread_count();
    barrier();
    if (thread_index() == 0) store_shared(kCountAt, 0U);
    barrier();
    for_each_quad(logits, -kInfinity, [&](uint32_t first, const Floats4& quad) {
      bool has_any = false;
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) has_any |= is_candidate(quad[e]);
      if (!has_any) return;
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) {
        if (first + e >= size_ || !is_candidate(quad[e])) continue;
        const uint32_t place = atomic_increment_shared(kCountAt);
        if (place < room) store_shared(kSampleFixedSharedBytes + 4 * place, first + e);
      }
    });
    barrier();
    if (const auto count = load_shared<uint32_t>(kCountAt); count <= room) candidates_ = count;
  }

  // Leaves each warp's result in shared memory.
  template <typename Combine>
  ISOLINE_DEVICE static void share_by_warp(uint64_t own, Combine combine) {
    own = across_lanes(kWarpSize, own, combine);
    barrier();
    if (lane_index() == 0) store_shared(kWarpsAt + 8 * warp_index(), own);
    barrier();
  }
  ISOLINE_DEVICE static uint64_t result_of(uint32_t warp) {
    return load_shared<uint64_t>(kWarpsAt + 8 * warp);
  }

  template <typename Combine>
  ISOLINE_DEVICE static uint64_t across_threads(uint64_t own, Combine combine,
                                                uint64_t neutral = 0) {
    share_by_warp(own, combine);
    return across_lanes(kWarpSize, lane_index() < warp_count() ? result_of(lane_index()) : neutral,
                        combine);
  }

  template <typename Term>
  ISOLINE_DEVICE uint64_t largest(const float* logits, Term term) const {
    uint64_t own = 0;
    for_each_token(logits,
                   [&](uint32_t token, float logit) { own = larger(own, term(token, logit)); });
    return across_threads(own, [](uint64_t a, uint64_t b) { return larger(a, b); });
  }

  template <typename Term>
  ISOLINE_DEVICE uint64_t sum(const float* logits, Term term) const {
    uint64_t own = 0;
    for_each_token(logits, [&](uint32_t token, float logit) { own += term(token, logit); });
    return across_threads(own, [](uint64_t a, uint64_t b) { return a + b; });
  }

  struct Entry {
    uint32_t key;
    uint64_t measure;
  };

  // One warp finds the last bin that, with all later ones, has the wanted measure. It leaves that
  // bin, and what is wanted of it, as the first two warps' results.
  ISOLINE_DEVICE static void find_bin(uint64_t wanted) {
    constexpr uint32_t kOwn = kBins / kWarpSize;
    const uint32_t first = kBins - kOwn * (lane_index() + 1);
    uint64_t own = 0;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kOwn; ++i) own += load_shared<uint64_t>(8 * (first + i));
    uint64_t total = own;
    const uint64_t before = sum_of_earlier_lanes(total);
    if (before >= wanted || (before + own < wanted && first > 0)) return;
    wanted -= before;
    uint32_t bin = first + kOwn - 1;
    for (; bin > first && load_shared<uint64_t>(8 * bin) < wanted; --bin) {
      wanted -= load_shared<uint64_t>(8 * bin);
    }
    store_shared(kWarpsAt, uint64_t{bin});
    store_shared(kWarpsAt + 8, wanted);
  }

  // Radix selection: the largest key that, with all larger ones, has the `wanted` measure.
  template <typename EntryOf>
  ISOLINE_DEVICE uint32_t select(const float* logits, uint64_t wanted, EntryOf entry_of) const {
    uint64_t prefix = 0;
    ISOLINE_NO_UNROLL
    for (uint32_t known = 32; known > 0; known -= 8) {
      barrier();
      for (uint32_t bin = thread_index(); bin < kBins; bin += thread_count()) {
        store_shared(8 * bin, uint64_t{0});
      }
      barrier();
      for_each_token(logits, [&](uint32_t token, float logit) {
        const auto [key, measure] = entry_of(token, logit);
        if (measure == 0 || uint64_t{key} >> known != prefix) return;
        atomic_add_shared(8 * ((key >> (known - 8)) % kBins), measure);
      });
      barrier();
      if (warp_index() == 0) find_bin(wanted);
      barrier();
      prefix = prefix << 8U | result_of(0);
      wanted = result_of(1);
    }
    return static_cast<uint32_t>(prefix);
  }

  template <typename T>
  ISOLINE_DEVICE const T* array_at(uint32_t offset) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(args_.rows) + offset);
  }

  // The logits after the edits and the mask.
  ISOLINE_DEVICE const float* adjust() const {
    struct Edit {
      int32_t token;
      float bias;
      int32_t count;
    };
    const uint32_t edits = load(&spec_->edits);
    const uint32_t mask_at = load(&spec_->mask_at);
    if (edits == 0 && mask_at == kNoIndex) return raw_;
    const auto masked = [&](uint32_t token, float logit) {
      if (mask_at == kNoIndex) return logit;
      return (load(array_at<uint32_t>(mask_at) + token / 32) >> (token % 32) & 1U) != 0
                 ? logit
                 : -kInfinity;
    };
    float* adjusted = floats_of(args_.adjusted, block_x());
    for_each_token(
        raw_, [&](uint32_t token, float logit) { store(adjusted + token, masked(token, logit)); });
    barrier();
    for (uint32_t i = thread_index(); i < edits; i += thread_count()) {
      const Edit edit = load(array_at<Edit>(load(&spec_->edits_at)) + i);
      float logit = load(raw_ + edit.token) + edit.bias;
      if (edit.count >= 0) {
        const float penalty = load(&spec_->repetition_penalty);
        logit = logit > 0 ? logit / penalty : logit * penalty;
        logit = larger(-kLargestFloat / 4, smaller(kLargestFloat / 4, logit));
      }
      if (edit.count > 0) {
        logit = logit - load(&spec_->frequency_penalty) * static_cast<float>(edit.count) -
                load(&spec_->presence_penalty);
      }
      store(adjusted + edit.token, masked(edit.token, logit));
    }
    barrier();
    return adjusted;
  }

  // The k-th largest logit. Among k or more groups of threads, each group's largest is as large as
  // the least of those, so no smaller logit can be it.
  ISOLINE_DEVICE float kth_largest(const float* logits, uint32_t k) {
    float max = -kInfinity;
    for_each_quad(logits, -kInfinity, [&](uint32_t /*first*/, const Floats4& quad) {
      max = fmaxf(fmaxf(max, fmaxf(quad[0], quad[1])), fmaxf(quad[2], quad[3]));
    });
    uint32_t own = key_of(max);
    uint32_t lanes = kWarpSize;
    while (lanes > 1 && k > thread_count() / lanes) lanes /= 2;
    own = largest_of_lanes(lanes, own);
    const uint64_t floor = across_threads(
        k <= thread_count() ? own : 0, [](uint64_t a, uint64_t b) { return smaller(a, b); },
        ~uint64_t{0});
    const float least = floor > 0 ? logit_in(floor << 32U) : -kInfinity;
    list_candidates(logits, [&](float logit) { return logit >= least; });
    return float_of_key(select(logits, k, [&](uint32_t /*token*/, float logit) {
      const uint32_t key = key_of(logit);
      return Entry{key, key >= floor ? 1U : 0U};
    }));
  }

  ISOLINE_DEVICE int32_t choose(uint64_t best) {
    const float* logits = adjust();
    if (logits != raw_) best = best_of</*kMustBeFinite=*/false>(logits);
    const float max = logit_in(best);
    if (max == -kInfinity) return -1;
    if (load(&spec_->is_greedy) != 0) return token_in(best);

    const uint32_t top_k = load(&spec_->top_k);
    const float least = top_k > 0 ? kth_largest(logits, top_k) : -kInfinity;
    const float scale = load(&spec_->inverse_temperature);
    float cutoff = load(&spec_->min_p);
    const auto weight_of = [&](float logit) {
      const float weight = exp_of((logit - max) * scale);
      return logit < least || weight < cutoff ? 0 : weight;
    };
    const auto mass = [&](uint32_t /*token*/, float logit) { return mass_of(weight_of(logit)); };

    if (const double top_p = load(&spec_->top_p); top_p != 1) {
      const auto total = static_cast<double>(sum(logits, mass));
      // Masses below this cannot reach the nucleus even all together.
      const auto negligible = static_cast<uint64_t>((1 - top_p) * total / (2.0 * size_));
      const uint64_t wanted = larger(static_cast<uint64_t>(top_p * total), uint64_t{1});
      list_candidates(logits, [&](float logit) { return mass_of(weight_of(logit)) >= negligible; });
      const uint32_t edge = select(logits, wanted, [&](uint32_t /*token*/, float logit) {
        const float weight = weight_of(logit);
        return Entry{bits_of(weight), mass_of(weight) >= negligible ? mass_of(weight) : 0};
      });
      cutoff = larger(cutoff, float_of(edge));
    }
    if (candidates_ == kNoIndex) {
      return draw([&](uint32_t token) { return mass(token, load(logits + token)); });
    }
    // The list has no order, so the tokens' numbers are the keys.
    const uint64_t target = target_within(sum(logits, mass));
    return token_in(select(logits, target + 1, [&](uint32_t token, float logit) {
      return Entry{~token, mass(token, logit)};
    }));
  }

  ISOLINE_DEVICE uint64_t target_within(uint64_t total) const {
    const double place = load(&spec_->uniform) * static_cast<double>(total);
    return smaller(total - 1, static_cast<uint64_t>(place));
  }

  // Each warp sums a part of the range, and the search goes on in the part that holds the target.
  template <typename Mass>
  ISOLINE_DEVICE int32_t draw(Mass mass) const {
    uint32_t first = 0;
    uint64_t target = 0;
    ISOLINE_NO_UNROLL
    for (uint32_t count = size_; count > 1;) {
      const uint32_t part = ceil_div(count, warp_count());
      const uint32_t end = smaller(count, (warp_index() + 1) * part);
      uint64_t own = 0;
      ISOLINE_UNROLL_BY_4
      for (uint32_t i = warp_index() * part + lane_index(); i < end; i += kWarpSize) {
        own += mass(first + i);
      }
      share_by_warp(own, [](uint64_t a, uint64_t b) { return a + b; });
      if (count == size_) {
        uint64_t total = 0;
        for (uint32_t warp = 0; warp < warp_count(); ++warp) total += result_of(warp);
        target = target_within(total);
      }
      uint32_t warp = 0;
      for (; (warp + 1) * part < count && result_of(warp) <= target; ++warp)
        target -= result_of(warp);
      first += warp * part;
      count = smaller(part, count - warp * part);
    }
    return static_cast<int32_t>(first);
  }

  // The host takes the logarithm.
  ISOLINE_DEVICE void score(int32_t token, uint64_t best) const {
    const float max = logit_in(best);
    const uint32_t parts = ceil_div(size_, kSamplePart);
    for (uint32_t pair = 2 * warp_index(); pair < parts; pair += 2 * warp_count()) {
      const uint32_t part = pair + lane_index() / kSumLanes;
      const uint32_t end = smaller(size_, (part + 1) * kSamplePart);
      float own = 0;
      ISOLINE_UNROLL_BY_4
      for (uint32_t i = part * kSamplePart + lane_index() % kSumLanes; i < end; i += kSumLanes) {
        own += exp_of(load(raw_ + i) - max);
      }
      own = sum_of_lanes(kSumLanes, own);
      if (lane_index() % kSumLanes == 0 && part < parts) {
        store_shared(kSampleFixedSharedBytes + 4 * part, own);
      }
    }
    const uint64_t chosen = rank_key(load(raw_ + token), token);
    const uint64_t ahead = sum(raw_, [&](uint32_t other, float logit) {
      return rank_key(logit, other) > chosen ? 1U : 0U;
    });
    if (thread_index() == 0) {
      double total = 0;
      for (uint32_t part = 0; part < parts; ++part) {
        total += load_shared<float>(kSampleFixedSharedBytes + 4 * part);
      }
      store(&out_->total, total);
      store(&out_->max, max);
      store(&out_->logit, load(raw_ + token));
      store(&out_->rank, static_cast<uint32_t>(ahead + 1));
    }
    const uint32_t wanted = load(&spec_->logprobs);
    ISOLINE_NO_UNROLL
    for (uint32_t i = 0; i < wanted; ++i) {
      if (i > 0) {
        best = largest(raw_, [&](uint32_t other, float logit) {
          return rank_key(logit, other) < best ? rank_key(logit, other) : 0;
        });
      }
      if (thread_index() != 0) continue;
      store(&out_->top[i], ScoredToken{token_in(best), load(raw_ + token_in(best))});
    }
  }

  const SampleArgs& args_;
  const SampleRow* spec_;
  SampleOut* out_;
  uint32_t size_;
  const float* raw_;
  uint32_t candidates_ = kNoIndex;
};

ISOLINE_DEVICE void sample_row(const SampleArgs& args) { RowSampler(args).run(); }

}  // namespace isoline::backends::cuda::kernels
