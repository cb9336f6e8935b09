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

// A guess at the floats that a node holds at once. Only the compiler knows.
size_t scratch_of(const graph::Graph& graph, const graph::Node& node, const Shape& shape) {
  const size_t rows = shape.rows(graph.values[node.output].axis);
  size_t floats = 4 * rows * graph.values[node.output].width;
  if (const auto* attention = node.as<graph::Attention>()) {
    const graph::KvCache& cache = graph.caches[attention->cache];
    floats += shape.context *
              (2 * rows * attention->heads + 3 * shape.sequences * cache.heads * cache.head_size);
  }
  const std::span<const graph::Node> linears = linears_of(node);
  if (const auto* linear = linears[0].as<graph::Linear>()) {
    const size_t outputs = linear->weight.rows();
    const size_t inputs = linear->weight.columns();
    floats += linears.size() * (outputs * inputs + rows * (outputs + inputs));
  }
  return floats;
}

struct Call {
  Segment segment;
  Executable executable;
  Lowered signature;
};

// The model, or what an adapter makes of it.
struct Variant final : LoadedAdapter {
  Parameters parameters;
  std::map<Shape, std::vector<Call>> calls;  // In order.
};

class PjrtBackend final : public Backend {
 public:
  PjrtBackend(const graph::Graph& graph, const Options& options, const Seat& seat)
      : seat_(seat),
        client_(seat.accelerator.client()),
        graph_(graph::select_early(graph)),
        buckets_(options.buckets),
        target_{graph_,
                Cuts(graph_),
                rounding_of(options),
                {options.capacity.blocks, options.capacity.state_blocks, feature_width(graph_)},
                {graph_, rounding_of(options).cache, options.capacity}},
        loader_(&client_, seat.device, target_.rounding, options.adapter_rank),
        exchange_(seat.accelerator, seat.device, seat.link, seat.shares_process, graph_),
        kernel_("PJRT " + client_.platform()) {
    base_.parameters = loader_.load(graph_);
    make_stores();
    compile_all();
  }

  MatrixView run(const Step& step, const Observer& observer) override {
    for (const BlockCopy& copy : step.copies) copy_block(copy);
    Frame frame(client_, seat_.device, graph_, target_.geometry, step, buckets_);
    // Decoding has the longer segments, and each is whole ones of a prompt's.
    const bool decodes = std::ranges::any_of(
        frame.runs, [](const Frame::Run& run) { return run.pass.shape.tokens == 1; });
    for (const Segment segment : target_.cuts.segments(decodes)) {
      if (const graph::Node* gather = gather_in(segment)) {
        exchange_.run(*gather, frame);
      } else {
        for (Frame::Run& run : frame.runs) advance(segment, frame, run, observer != nullptr);
      }
      if (observer) show(segment, frame, observer);
      for (Frame::Run& run : frame.runs) release(segment, run);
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
      for (const Segment segment : target_.cuts.segments(shape.tokens == 1)) {
        if (const graph::Node* gather = gather_in(segment)) exchange_.prepare(*gather, shape);
      }
      ++done;
    }
  }

  // Only a program that is new to the accelerator is compiled.
  void bind(Variant& variant, const Shape& shape) const {
    std::vector<Call>& calls = variant.calls[shape];
    for (const Segment segment : target_.cuts.segments(shape.tokens == 1)) {
      if (gather_in(segment) != nullptr) continue;
      Lowered lowered = lower(target_, segment, shape, variant.parameters);
      Executable executable = seat_.accelerator.load(std::exchange(lowered.text, {}));
      calls.push_back({segment, std::move(executable), std::move(lowered)});
    }
  }

  // Launches the pass's programs up to the end of `segment`.
  void advance(Segment segment, Frame& frame, Frame::Run& run, bool is_observed) {
    const auto* adapter = static_cast<const Variant*>(run.pass.lanes[0].chunk->adapter);
    const std::vector<Call>& calls =
        (adapter != nullptr ? *adapter : base_).calls.at(run.pass.shape);
    while (run.launches < calls.size() && calls[run.launches].segment.data() <= &segment.back()) {
      const Call& call = calls[run.launches++];
      const Buffer last = launch(call, frame, run);
      if (is_observed) {
        client_.await(last);
        frame.index(run, last, call.signature.inner);
      } else {
        release(call.segment, run);
      }
    }
  }

  // Returns its last result, which is its record if it has one.
  Buffer launch(const Call& call, Frame& frame, Frame::Run& run) {
    const Lowered& signature = call.signature;
    const Overloaded find{
        [&](ValueArgument argument) { return run.values[argument.value].get(); },
        [&](StoreArgument argument) { return stores_[argument.store].get(); },
        [&](const Feed& feed) { return frame.feed(run, feed).get(); },
        [](const Parameter* parameter) { return parameter->buffer.get(); },
    };
    arguments_.clear();
    for (const Argument& argument : signature.arguments)
      arguments_.push_back(std::visit(find, argument));
    const size_t count = signature.stores.size() + signature.values.size();
    std::vector<Buffer> results = client_.execute(
        call.executable, arguments_, count + (signature.inner.empty() ? 0 : 1), seat_.device);
    auto result = results.begin();
    for (const size_t store : signature.stores) {
      frame.donated.push_back(std::exchange(stores_[store], *result++));
    }
    for (const graph::ValueId id : signature.values) run.values[id] = *result++;
    return results.back();
  }

  void release(Segment segment, Frame::Run& run) const {
    run.recorded.clear();
    for (const graph::Group& group : segment) {
      for (const graph::ValueId id : group.inputs) {
        if (!target_.cuts.outlives(id, segment)) run.values[id].reset();
      }
    }
  }

  void show(Segment segment, const Frame& frame, const Observer& observer) const {
    const auto read = [&](graph::ValueId id) { return frame.read(id); };
    for (const graph::Group& group : segment) observer({graph_, group, kernel_, read});
  }

  Seat seat_;
  const Client& client_;
  graph::Graph graph_;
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

Rounding rounding_of(const Options& options) {
  if (options.cache == DType::kInt8)
    fail("--kv-cache-dtype int8 is not implemented for PJRT; use fp8, or --device cpu");
  Rounding rounding{.cache = options.cache.value_or(options.dtype), .keeps_bits = false};
  if (options.dtype == DType::kBf16) rounding.weights = rounding.operands = options.dtype;
  return rounding;
}

Footprint footprint(const graph::Graph& graph, const Options& options) {
  const graph::Graph planned = graph::select_early(graph);
  std::ranges::for_each(planned.nodes, check_can_lower);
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
