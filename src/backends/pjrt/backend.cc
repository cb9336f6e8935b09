#include "backends/pjrt/backend.h"

#include "backends/pjrt/exchange.h"
#include "backends/pjrt/lowering/segment.h"
#include "base/log.h"
#include "base/overloaded.h"
#include "base/stopwatch.h"
#include "graph/select_early.h"

namespace isoline::backends::pjrt {
namespace {

constexpr double kSecondsBetweenReports = 5;

Rounding rounding_of(const Options& options) {
  Rounding rounding{.cache = options.cache.value_or(options.dtype), .keeps_bits = false};
  if (options.dtype == DType::kBf16) rounding.weights = rounding.operands = options.dtype;
  return rounding;
}

// A guess at the floats that a node holds at once. Only the compiler knows.
size_t scratch_of(const graph::Graph& graph, const graph::Node& node, const Shape& shape) {
  const size_t rows = shape.rows(graph.values[node.output].axis);
  size_t floats = 4 * rows * graph.values[node.output].width;
  if (const auto* attention = node.as<graph::Attention>()) {
    const graph::KvCache& cache = graph.caches[attention->cache];
    floats += shape.context *
              (2 * rows * attention->heads + 3 * shape.sequences * cache.heads * cache.head_size);
  }
  const std::span<const graph::Node> experts = experts_of(node.op);
  const graph::Node& product = experts.empty() ? node : experts[0];
  if (const auto* linear = product.as<graph::Linear>()) {
    const size_t outputs = linear->weight.rows();
    const size_t inputs = linear->weight.columns();
    floats += std::max<size_t>(experts.size(), 1) * (outputs * inputs + rows * (outputs + inputs));
  }
  return floats;
}

const graph::Node* gather_in(Segment segment) {
  const graph::Node* node = segment[0].nodes[0];
  return node->as<graph::Gather>() != nullptr ? node : nullptr;
}

struct Call {
  Executable executable;
  Lowered signature;
};

// The model, or what an adapter makes of it.
struct Variant final : LoadedAdapter {
  Parameters parameters;
  std::map<Shape, std::vector<Call>> calls;  // By segment.
};

class PjrtBackend final : public Backend {
 public:
  PjrtBackend(const graph::Graph& graph, const Options& options, const Seat& seat)
      : seat_(seat),
        client_(seat.accelerator.client()),
        graph_(graph::select_early(graph)),
        groups_(graph::fuse(graph_)),
        segments_(cut_into_segments(graph_, groups_)),
        buckets_(options.buckets),
        target_{graph_,
                rounding_of(options),
                {options.capacity.blocks, options.capacity.state_blocks, feature_width(graph_)},
                {graph_, rounding_of(options).cache, options.capacity}},
        loader_(&client_, seat.device, target_.rounding, options.adapter_rank),
        exchange_(seat.accelerator, seat.device, seat.link, seat.shares_process, graph_),
        kernel_("PJRT " + client_.platform()) {
    base_.parameters = loader_.load(graph_);
    make_stores();
    find_last_reads();
    compile_all();
  }

  MatrixView run(const Step& step, const Observer& observer) override {
    for (const BlockCopy& copy : step.copies) copy_block(copy);
    Frame frame(client_, seat_.device, graph_, target_.geometry, step, buckets_);
    for (size_t i = 0; i < segments_.size(); ++i) {
      if (const graph::Node* gather = gather_in(segments_[i])) {
        exchange_.run(*gather, frame);
      } else {
        for (Frame::Run& run : frame.runs) launch(i, frame, run);
      }
      if (observer) show(segments_[i], frame, observer);
      for (Frame::Run& run : frame.runs) {
        for (const graph::ValueId id : last_reads_[i]) run.values[id].reset();
      }
    }
    return read_logits(frame);
  }

  std::shared_ptr<const LoadedAdapter> load(const graph::Adapter& adapter) const override {
    const auto variant = std::make_shared<Variant>();
    const std::lock_guard lock(loading_);
    variant->parameters = loader_.adapt(graph_, base_.parameters, adapter);
    for (const Shape& shape : buckets_.shapes()) bind(*variant, shape);
    return variant;
  }

  // A step is whole passes of the largest bucket.
  Capacity adjust(const Capacity& planned) const override {
    Capacity capacity = planned;
    const size_t pass = buckets_.most_tokens();
    capacity.tokens = std::max<size_t>(planned.tokens / pass, 1) * pass;
    return capacity;
  }

  std::vector<std::string> buckets() const override {
    std::vector<std::string> names;
    for (const Shape& shape : buckets_.shapes()) names.push_back(pjrt::describe(shape));
    return names;
  }

  Rounding rounding() const override { return target_.rounding; }

  std::string describe() const override {
    return fmt::format("{} ({}), {} buckets", kernel_, client_.version(), buckets_.shapes().size());
  }

 private:
  MatrixView read_logits(const Frame& frame) {
    const size_t width = graph_.values[graph_.logits].width;
    if (frame.runs.size() != 1 || width == 0) return (logits_ = frame.read(graph_.logits)).view();
    // A lone pass has its outputs in order, with the padding after them.
    const Frame::Run& run = frame.runs[0];
    if (logits_.rows() != run.pass.shape.outputs) logits_ = Matrix(run.pass.shape.outputs, width);
    client_.download(run.values[graph_.logits], std::as_writable_bytes(logits_.values()));
    return {logits_.values().data(), frame.step().outputs.size(), width, width};
  }

  void make_stores() {
    for (const TensorType& type : target_.stores.types) {
      Program zeros;
      const Executable fill = seat_.accelerator.load(zeros.finish({filled(zeros, type, 0)}));
      stores_.push_back(client_.execute(fill, {}, 1, seat_.device)[0]);

      Program copy;
      const Tensor store = copy.argument(type);
      const Tensor ends = copy.argument({Element::kI32, {2}});
      copy.donate(store, 0);
      const Tensor row = take(store, slice(ends, 0, {0, 1}));
      copiers_.push_back(
          seat_.accelerator.load(copy.finish({put(store, slice(ends, 0, {1, 1}), row)})));
    }
  }

  void copy_block(const BlockCopy& copy) {
    const std::array ids{copy.from, copy.to};
    const Buffer ends = client_.upload({Element::kI32, {2}}, ids.data(), seat_.device);
    for (size_t i = 0; i < stores_.size(); ++i) {
      stores_[i] = client_.execute(copiers_[i], std::array{stores_[i].get(), ends.get()}, 1,
                                   seat_.device)[0];
    }
  }

  void find_last_reads() {
    std::map<graph::ValueId, size_t> last;
    for (size_t i = 0; i < segments_.size(); ++i) {
      for (const graph::Group& group : segments_[i]) {
        for (const graph::ValueId id : group.inputs) last[id] = i;
        for (const graph::ValueId id : group.outputs) last[id] = i;
      }
    }
    last.erase(graph_.logits);
    last_reads_.resize(segments_.size());
    for (const auto& [id, segment] : last) last_reads_[segment].push_back(id);
  }

  void compile_all() {
    Stopwatch silence;
    const bool reports = seat_.link == nullptr || seat_.link->rank() == 0;
    for (size_t done = 0; const Shape& shape : buckets_.shapes()) {
      if (reports && silence.seconds() > kSecondsBetweenReports) {
        log::info("compiling bucket {} of {}: {}", done + 1, buckets_.shapes().size(),
                  pjrt::describe(shape));
        silence = {};
      }
      bind(base_, shape);
      for (const Segment segment : segments_) {
        if (const graph::Node* gather = gather_in(segment)) exchange_.prepare(*gather, shape);
      }
      ++done;
    }
  }

  // Only a program that is new to the accelerator is compiled.
  void bind(Variant& variant, const Shape& shape) const {
    std::vector<Call>& calls = variant.calls[shape] = std::vector<Call>(segments_.size());
    for (size_t i = 0; i < calls.size(); ++i) {
      if (gather_in(segments_[i]) != nullptr) continue;
      calls[i].signature = lower(target_, segments_[i], shape, variant.parameters);
      calls[i].executable = seat_.accelerator.load(std::exchange(calls[i].signature.text, {}));
    }
  }

  void launch(size_t segment, const Frame& frame, Frame::Run& run) {
    const auto* adapter = static_cast<const Variant*>(run.pass.lanes[0].chunk->adapter);
    const auto& [executable, signature] =
        (adapter != nullptr ? *adapter : base_).calls.at(run.pass.shape)[segment];
    const Overloaded find{
        [&](ValueArgument argument) { return run.values[argument.value].get(); },
        [&](StoreArgument argument) { return stores_[argument.store].get(); },
        [&](const Feed& feed) { return frame.feed(run, feed).get(); },
        [](const Parameter* parameter) { return parameter->buffer.get(); },
    };
    arguments_.clear();
    for (const Argument& argument : signature.arguments)
      arguments_.push_back(std::visit(find, argument));
    std::vector<Buffer> results = client_.execute(
        executable, arguments_, signature.stores.size() + signature.values.size(), seat_.device);
    auto result = results.begin();
    for (const size_t store : signature.stores) stores_[store] = std::move(*result++);
    for (const graph::ValueId id : signature.values) run.values[id] = std::move(*result++);
  }

  void show(Segment segment, const Frame& frame, const Observer& observer) const {
    const auto read = [&](graph::ValueId id) { return frame.read(id); };
    for (const graph::Group& group : segment) {
      for (const Frame::Run& run : frame.runs) {
        if (const Buffer& made = run.values[group.outputs[0]]) client_.await(made);
      }
      observer({graph_, group, kernel_, read});
    }
  }

  Seat seat_;
  const Client& client_;
  graph::Graph graph_;
  std::vector<graph::Group> groups_;
  std::vector<Segment> segments_;
  std::vector<std::vector<graph::ValueId>> last_reads_;  // By segment.
  Buckets buckets_;
  Target target_;
  mutable std::mutex loading_;
  mutable ParameterLoader loader_;
  Exchange exchange_;
  std::string kernel_;
  Variant base_;
  std::vector<Buffer> stores_;
  std::vector<Executable> copiers_;  // By store.
  std::vector<void*> arguments_;
  Matrix logits_;
};

}  // namespace

Footprint footprint(const graph::Graph& graph, const Options& options) {
  const graph::Graph planned = graph::select_early(graph);
  const Rounding rounding = rounding_of(options);
  ParameterLoader counter(nullptr, 0, rounding, options.adapter_rank);
  counter.load(planned);
  const Stores stores(planned, rounding.cache, options.capacity);
  size_t floats = 0;
  for (const Shape& shape : options.buckets.shapes()) {
    for (const graph::Node& node : planned.nodes) {
      floats = std::max(floats, scratch_of(planned, node, shape));
    }
  }
  return {.weights = counter.bytes(),
          .workspace = floats * sizeof(float) + stores.block_bytes(),
          .per_block = std::max<size_t>(stores.block_bytes(), 1),
          .state_blocks = stores.state_blocks};
}

std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const Options& options,
                                      const Seat& seat) {
  return std::make_unique<PjrtBackend>(graph, options, seat);
}

}  // namespace isoline::backends::pjrt
