#pragma once

#include <list>
#include <memory>

#include "base/task_queue.h"
#include "engine/offload/prefix_store.h"
#include "engine/scheduling/block_manager.h"

namespace isoline::engine {

// Moves blocks between one engine's cache and a PrefixStore, on threads of its own. Every block is
// saved soon after it is computed, so no eviction waits for that. A prefix is loaded when its
// sequence is about to start, and only that sequence waits. Only the engine's thread calls it.
class Offloader final : public CacheObserver {
 public:
  // `on_done` is called, on another thread, when `advance` has something to do.
  Offloader(std::shared_ptr<const PrefixStore> store, loading::Executor& executor,
            BlockManager& blocks, std::function<void()> on_done);

  // See SchedulingRules::awaits_load.
  bool awaits_load(Sequence& sequence, size_t cached);
  // Before the sequence leaves the scheduler.
  void remove(Sequence& sequence);
  // Ends and starts transfers, given how many steps have been submitted and how many are over.
  void advance(uint64_t submitted, uint64_t completed);
  bool is_idle() const { return waiting_saves_.empty() && saves_.empty() && !load_; }

 private:
  using BlockId = backends::BlockId;

  struct Part {
    PrefixStore::Key key;
    BlockId block;
    uint64_t version = 0;  // Of the block, for a save.
    size_t end = 0;        // Of the prefix, for a load.
    bool is_loaded = false;
  };

  struct Transfer {
    std::vector<Part> parts;
    // A step that was planned before it may still write its blocks, or read them.
    std::optional<uint64_t> after_step;
    std::atomic<size_t> tasks = 0;  // That are not done.
    bool has_started = false;
  };

  struct Save : Transfer {
    std::optional<Digest> state_mark;
    std::shared_ptr<void> hand_over;
  };

  struct Load : Transfer {
    Sequence* sequence = nullptr;  // Null once it has left.
    std::vector<BlockId> present;  // The rest of its prefix, held so as not to be evicted.
  };

  void on_block(Sequence& sequence, size_t end, size_t group, BlockId block) override;
  void on_state(Sequence& sequence, size_t end, std::span<const BlockId> blocks) override;
  std::optional<BlockId> find_cached(Sequence& sequence, size_t end, size_t group) const;
  bool is_growing(const Part& part) const;
  void start_saves(uint64_t submitted, uint64_t completed);
  void run_save(Save& save);
  void plan_load(Sequence& sequence);
  void start_load();
  void run_load(std::span<Part> parts);
  void end_load();

  static constexpr size_t kLoadThreads = 4;

  std::shared_ptr<const PrefixStore> store_;
  std::vector<std::pair<backends::Backend*, size_t>> owners_;  // With their bytes of a block.
  backends::Capacity capacity_;
  BlockManager& blocks_;
  BlockPool& pool_;
  std::function<void()> on_done_;
  std::list<Save> waiting_saves_;
  std::list<Save> saves_;  // Their blocks are held.
  size_t saving_blocks_ = 0;
  std::unique_ptr<Load> load_;
  std::vector<std::byte> save_buffer_;
  TaskQueue saver_{1, SIZE_MAX};
  TaskQueue toucher_{1, 256};
  TaskQueue loaders_{kLoadThreads, SIZE_MAX};
};

}  // namespace isoline::engine
