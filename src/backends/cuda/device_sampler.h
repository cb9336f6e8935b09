#pragma once

#include "backends/cuda/kernels/args.h"
#include "backends/cuda/stream.h"
#include "backends/sampling/sampler.h"

namespace isoline::backends::cuda {

// Samples rows of logits on the GPU. Only tokens and logprobs come back, except that a row is
// copied for the host to score if it asks for processed logprobs, or for more than
// kMaxDeviceLogprobs.
class DeviceSampler {
 public:
  // `args` has all but the request and its results.
  DeviceSampler(const Stream& stream, const SampleArgs& args);

  void start(std::vector<SampleSpec> specs);
  std::vector<Sample> collect();

 private:
  const Stream& stream_;
  SampleArgs args_;
  std::vector<SampleSpec> specs_;
  GrowingBuffer staged_request_;
  GrowingBuffer request_;
  GrowingBuffer results_;
  GrowingBuffer received_;  // The results, and then any rows.
  Event done_;
  Sampler host_sampler_;
};

}  // namespace isoline::backends::cuda
