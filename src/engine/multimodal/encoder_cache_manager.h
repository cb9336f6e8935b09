#pragma once

#include <map>

#include "engine/multimodal/encoder_worker.h"
#include "engine/request.h"
#include "engine/scheduling/sequence.h"

namespace isoline::engine {

// Gives sequences the features and the positions of their encoder inputs. An encoder input is
// encoded only when a step is about to reach it, so one that a cached prefix covers never is. For
// the engine's thread.
class EncoderCacheManager {
 public:
  using LoadedAdapterPtr = std::shared_ptr<const backends::LoadedAdapter>;

  // `bytes` is for the features that are kept, and again for those that wait for their step.
  EncoderCacheManager(loading::EncoderRunner& encoder, size_t bytes, std::function<void()> on_ready,
                      bool keeps_images_whole = false);

  void add(Sequence& sequence, const std::vector<loading::PlacedEncoderInput>& encoder_inputs);
  void remove(const Sequence& sequence);
  // Before each plan: lets go of the features that their sequences have passed.
  void release_unneeded();

  // How far towards `end` the sequence can be computed now. Asks for what it lacks.
  size_t ready_until(const Sequence& sequence, size_t end, const LoadedAdapterPtr& adapter);
  Failures failures() const;
  // `plan` are the step's chunks.
  void fill(backends::Step& step, std::span<const ScheduledSeq> plan) const;

  EncoderWorker& worker() { return worker_; }

 private:
  struct Entry {
    loading::PlacedEncoderInput placed;
    Digest key;
    size_t
        origin;  // The positions that rotary encoding gives its first token, and the text after it.
    size_t next;
    std::shared_ptr<const EncoderWorker::Encoding> encoding;

    size_t end() const { return placed.first + placed.encoder_input->tokens(); }
    size_t position_after(size_t token) const { return next + token - end(); }
  };

  TokenId stand_in_for(const Digest& key);
  void release(Entry& entry);

  const models::Encoder& definition_;
  bool keeps_images_whole_;
  EncoderWorker worker_;
  size_t budget_;  // In tokens, as is the next.
  size_t held_ = 0;
  bool first_in_line_ = true;  // No sequence has come to an encoder input yet in this plan.
  std::map<Sequence*, std::vector<Entry>, std::less<>> entries_;
  std::map<Digest, TokenId> stand_ins_;
  uint32_t stand_ins_made_ = 0;
};

}  // namespace isoline::engine
