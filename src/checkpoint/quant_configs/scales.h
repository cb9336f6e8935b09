#pragma once

#include "checkpoint/ledger.h"
#include "checkpoint/quant_configs/channel_table.h"
#include "checkpoint/quant_configs/quant_config.h"

namespace isoline::checkpoint {

// The scales of one matrix.
class StoredScales {
 public:
  // Also checks the scales of the module's inputs, and sets them aside.
  StoredScales(Ledger& ledger, const Module& module, const Scheme& scheme);

  DType type() const { return type_; }
  // Fills in the scales, the factors and the divisor. Fails at a scale that is not finite.
  void read(Rows rows, QuantizedRows& out) const;

 private:
  Scheme::Scales kind_;
  size_t groups_;
  ChannelTable table_;
  DType type_ = DType::kBf16;
  float global_ = 1;
};

// Neuron's checkpoints announce nothing: bytes with a scale beside them are all there is.
std::optional<Scheme> unannounced_scheme(const Ledger& ledger, const Module& module);

CacheScales take_cache_scales(Ledger& ledger, const std::string& attention, size_t heads,
                              Need need);

}  // namespace isoline::checkpoint
