#include "backends/cuda/step_launcher.h"

#include <utility>

namespace isoline::backends::cuda {
namespace {

// Holds row ops back until something else follows, and then launches them as one.
class FusingQueue {
 public:
  FusingQueue(const Stream& stream, const Bucket& bucket, uint32_t* finished_blocks)
      : stream_(stream), bucket_(bucket), finished_blocks_(finished_blocks) {}

  void add(const Launcher& launcher) {
    const std::optional<Fusable>& op = launcher.fusable;
    if (!op) {
      flush();
      return launcher(stream_, bucket_);
    }
    if (held_.empty() || held_[0]->fusable->axis != op->axis || !fused_.try_add(op->op)) {
      flush();
      fused_ = {bucket_.step_rows(op->axis), bucket_.rows(op->axis), finished_blocks_};
      fused_.try_add(op->op);
    }
    held_.push_back(&launcher);
  }

  void hand_over_to(FusingQueue& other) {
    for (const Launcher* launcher : std::exchange(held_, {})) other.add(*launcher);
  }

  void flush() {
    if (held_.size() == 1) (*held_[0])(stream_, bucket_);
    if (held_.size() > 1) fused_.launch(stream_);
    held_.clear();
  }

 private:
  const Stream& stream_;
  const Bucket& bucket_;
  uint32_t* finished_blocks_;
  std::vector<const Launcher*> held_;
  FusedLaunch fused_{nullptr, 0};
};

class StepLauncher {
 public:
  StepLauncher(const Program& program, const Bucket& bucket, const std::vector<bool>& adapted,
               const SideStream* side)
      : program_(program),
        bucket_(bucket),
        adapted_(adapted),
        side_(side),
        stream_(*program.site().stream),
        main_(stream_, bucket, program.finished_blocks()) {}

  void run() {
    size_t next = 0;
    for (const SideBranch& branch : program_.side_branches()) {
      if (side_ == nullptr || has_adapter(branch)) continue;
      while (next <= branch.fork) add_with_siblings(launchers(next++));
      add_branch(branch);
      next = branch.join + 1;
    }
    while (next < adapted_.size()) add_with_siblings(launchers(next++));
    main_.flush();
  }

 private:
  const Launchers& launchers(size_t group) const {
    return program_.launchers(group).choose(adapted_[group]);
  }

  // All of LoRA's launches share one buffer.
  bool has_adapter(const SideBranch& branch) const {
    for (size_t i = branch.groups.first; i < branch.groups.end(); ++i) {
      if (adapted_[i]) return true;
    }
    return false;
  }

  void add_with_siblings(const Launchers& all) {
    for (size_t i = 0; i < all.size(); ++i) {
      if (side_ == nullptr || i + 1 == all.size() || !all[i + 1].is_sibling) {
        main_.add(all[i]);
        continue;
      }
      fork();
      all[i](stream_, bucket_);
      all[++i](side_->stream, bucket_);
      join();
    }
  }

  // The row ops at the branch's end are fused with the combine's last launch, which adds them in.
  void add_branch(const SideBranch& branch) {
    fork();
    FusingQueue aside(side_->stream, bucket_, program_.finished_blocks());
    for (size_t group = branch.fork + 1; group <= branch.join; ++group) {
      for (const Launcher& launcher : launchers(group)) {
        if (group == branch.join && &launcher == &launchers(group).back()) {
          join();
          aside.hand_over_to(main_);
        }
        (branch.groups.contains(group) ? aside : main_).add(launcher);
      }
    }
  }

  void fork() {
    main_.flush();
    stream_.record(side_->event);
    side_->stream.follow(side_->event.get());
  }
  void join() const {
    side_->stream.record(side_->event);
    stream_.follow(side_->event.get());
  }

  const Program& program_;
  const Bucket& bucket_;
  const std::vector<bool>& adapted_;
  const SideStream* side_;
  const Stream& stream_;
  FusingQueue main_;
};

}  // namespace

void launch_step(const Program& program, const Bucket& bucket, const std::vector<bool>& adapted,
                 const SideStream* side) {
  StepLauncher(program, bucket, adapted, side).run();
}

}  // namespace isoline::backends::cuda
