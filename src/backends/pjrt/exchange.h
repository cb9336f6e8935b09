#pragma once

#include "backends/pjrt/device/accelerator.h"
#include "backends/pjrt/frame.h"
#include "collective/link.h"

namespace isoline::backends::pjrt {

// Runs a shard's gathers. Where a stage's ranks are devices of one process, they use the plug-in's
// own collective, with their shares padded to one shape. Anything else goes through the host.
class Exchange {
 public:
  Exchange(Accelerator& accelerator, size_t device, collective::Link* link, bool shares_process,
           const graph::Graph& graph)
      : accelerator_(accelerator),
        device_(device),
        link_(link),
        shares_process_(shares_process),
        graph_(graph) {}

  // Compiles what `run` will need for passes of this shape.
  void prepare(const graph::Node& node, const Shape& shape);
  void run(const graph::Node& node, Frame& frame);

 private:
  struct Programs {
    Executable pad;     // Null if this rank's share is one of the largest.
    Executable gather;  // Only for the stage's first rank, which starts it for all.
  };

  struct Offer {
    Buffer share;
    Buffer tokens;
    Buffer whole;
  };

  bool stays_on_devices(const graph::AllGather& op) const;
  const Programs& programs_for(const graph::Node& node, const Shape& shape);
  Buffer gather_on_devices(const graph::Node& node, Frame& frame, Frame::Run& run);
  void gather_through_host(const graph::Node& node, Frame& frame);

  Accelerator& accelerator_;
  size_t device_;
  collective::Link* link_;
  bool shares_process_;
  const graph::Graph& graph_;
  std::map<std::pair<const graph::Node*, size_t>, Programs> programs_;  // By node and rows.
  // Not a local: if the group fails, the first rank may still be looking at it.
  Offer offer_;
  Buffer latest_;  // The result of the last gather on the devices.
};

}  // namespace isoline::backends::pjrt
