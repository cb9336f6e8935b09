"""A quantized checkpoint that could be misread is refused, with the tensor or the key named."""

import pytest
import torch

from harness.dialects import DOWN, UP, copy_of, twins_of
from harness.editing import editing_json, editing_tensors
from harness.program import refusal
from harness.quantizers.layers import WEIGHTS, stored_tensors, tensors_of

ATTENTION = "model.layers.0.self_attn"
FIRST = "model.layers.0."  # For faults in every layer.
NAN, INFINITY = float("nan"), float("inf")


def cases(table):
    """Only the dialects whose tools import quickly run under the sanitizers."""
    return [
        pytest.param(*case, marks=[pytest.mark.sanitize] * case[0].startswith(("ct-", "fp8-")))
        for case in table
    ]


def assert_refused(model, *words):
    message = refusal(model, env={"HF_HUB_OFFLINE": 1})
    message = message.replace(str(model), "")  # It holds the test's name.
    assert [word for word in words if word not in message] == [], message


def last(value):
    """Sets the last element, which a check reaches last."""

    def edit(tensor):
        changed = tensor.float().flatten().index_fill(0, torch.tensor(tensor.numel() - 1), value)
        return changed.reshape(tensor.shape).to(tensor.dtype)

    edit.__name__ = f"last is {value}"
    return edit


def removed(tensor):
    return None


def longer(tensor):
    rows = torch.atleast_1d(tensor)
    return torch.cat([rows, rows[:1]])


def transposed(tensor):
    return tensor.T.contiguous()


def widened(tensor):
    return tensor.to(torch.bfloat16)


def integral(tensor):
    return tensor.int()


SCALES = [
    ("ct-fp8-tensor", f"{DOWN}.weight_scale"),
    ("ct-fp8-tensor", f"{DOWN}.input_scale"),
    ("ct-fp8-channel", f"{DOWN}.weight_scale"),
    ("ct-w4-24-asymmetric", f"{DOWN}.weight_scale"),
    ("ct-nvfp4", f"{DOWN}.weight_scale"),
    ("ct-nvfp4", f"{DOWN}.weight_global_scale"),
    ("ct-kv-head", f"{ATTENTION}.v_scale"),
    ("fp8-block-ragged", f"{DOWN}.weight_scale_inv"),
    ("fbgemm", f"{DOWN}.weight_scale"),
    ("modelopt-nvfp4", f"{DOWN}.weight_scale_2"),
    ("modelopt-block", f"{DOWN}.weight_scale"),
    ("gptq-act-order", f"{DOWN}.scales"),
    ("awq-24", f"{DOWN}.scales"),
]
WRONG_TENSORS = [
    *[(*scale, edit) for scale in SCALES for edit in [removed, longer, last(NAN)]],
    ("ct-fp8-channel", f"{DOWN}.weight_scale", last(INFINITY)),
    ("ct-fp8-channel", f"{DOWN}.weight_scale", integral),
    ("ct-fp8-channel", f"{DOWN}.weight", widened),
    ("ct-fp8-block", f"{DOWN}.weight_scale", transposed),
    ("fp8-block-ragged", f"{DOWN}.weight_scale_inv", torch.reciprocal),
    ("ct-mxfp4", f"{DOWN}.weight_scale", last(255)),  # E8M0's NaN.
    ("ct-nvfp4", f"{DOWN}.weight_global_scale", last(0)),  # It divides.
    ("ct-kv-tensor", f"{ATTENTION}.k_scale", last(0)),
    ("ct-w8a8-asymmetric", f"{DOWN}.weight_zero_point", removed),
    ("ct-w4-24-asymmetric", f"{DOWN}.weight_zero_point", removed),
    ("ct-w4-24-asymmetric", f"{DOWN}.weight_packed", transposed),
    ("ct-w4-24-asymmetric", f"{DOWN}.weight_shape", last(280)),
    ("ct-w4-group-order", f"{DOWN}.weight_g_idx", removed),
    ("ct-w4-group-order", f"{DOWN}.weight_g_idx", last(6)),
    ("ct-w4-group-order", f"{DOWN}.weight_g_idx", last(-1)),
    ("neuron-fp8-channel", f"{DOWN}.scale", longer),
    ("neuron-int8-tensor", f"{DOWN}.scale", last(INFINITY)),
    ("gptq-act-order", f"{DOWN}.g_idx", removed),
    ("gptq-act-order", f"{DOWN}.g_idx", longer),
    ("gptq-act-order", f"{DOWN}.g_idx", last(5)),
    ("gptq-act-order", f"{DOWN}.g_idx", last(-1)),
    ("gptq-act-order", f"{DOWN}.qzeros", removed),
    ("gptq-act-order", f"{DOWN}.qweight", transposed),
    ("awq-24", f"{DOWN}.qzeros", longer),
]


@pytest.mark.parametrize(("dialect", "name", "edit"), cases(WRONG_TENSORS))
def test_wrong_tensor(tmp_path, dialect, name, edit):
    with editing_tensors(copy_of(dialect, tmp_path) / WEIGHTS) as tensors:
        if (changed := edit(tensors.pop(name))) is not None:
            tensors[name] = changed
    assert_refused(tmp_path, name)


@pytest.mark.parametrize("zero", [-9, 8])
def test_an_unpacked_zero_point_must_be_a_code(tmp_path, zero):
    name = f"{DOWN}.weight_zero_point"
    with editing_tensors(copy_of("ct-w4-24-asymmetric", tmp_path) / WEIGHTS) as tensors:
        tensors[name] = last(zero)(torch.zeros_like(tensors[f"{DOWN}.weight_scale"]).to(torch.int8))
    assert_refused(tmp_path, name, f"{zero}, outside -8 to 7")


EXTRA_TENSORS = [
    ("ct-fp8-channel", f"{DOWN}.weight_scale_inv", (78, 1)),
    ("ct-fp8-channel", "model.norm.weight_scale", (1,)),
    ("ct-mixed", f"{UP}.weight_scale", (288, 1)),
    ("ct-w4-128", f"{DOWN}.weight", (128, 384)),
    ("ct-mxfp4", f"{DOWN}.weight_global_scale", (1,)),
    ("fp8-tensor", f"{DOWN}.weight_scale_inv", ()),
    ("neuron-fp8-channel", f"{ATTENTION}.k_proj.scale", (44, 1)),
]


@pytest.mark.parametrize(("dialect", "name", "shape"), cases(EXTRA_TENSORS))
def test_extra_tensor(tmp_path, dialect, name, shape):
    with editing_tensors(copy_of(dialect, tmp_path) / WEIGHTS) as tensors:
        tensors[name] = torch.ones(shape)
    assert_refused(tmp_path, name.removesuffix("_inv"))  # Of two scales, either is the extra one.


WEIGHT_ARGUMENTS = "config_groups.group_0.weights"
WRONG_CONFIGS = [
    # Schemes that are not read.
    ("fp8-tensor", "quant_method", "bitsandbytes", "bitsandbytes"),
    ("fp8-tensor", "activation_scheme", "sometimes", "activation_scheme"),
    ("fp8-block-ragged", "fmt", "e5m2", "fmt"),
    ("fp8-block-ragged", "weight_block_size", [128, 0], "weight_block_size"),
    ("ct-w4-128", "config_groups.group_0.format", "marlin-24", "marlin-24"),
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.num_bits", 3, "num_bits"),
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.strategy", "diagonal", "strategy"),
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.type", "codebook", "codebook"),
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.group_size", 0, "group_size"),
    ("ct-w4-128", "transform_config", {"config_groups": {"u": {}}}, "transform_config"),
    ("ct-w4-128", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config"),
    ("ct-w4-128", "ignore", ["re:(unclosed"], "(unclosed"),
    ("modelopt-tensor", "quant_algo", "W4A8_AWQ", "W4A8_AWQ"),
    ("gptq-v1", "bits", 2, "bits"),
    ("gptq-v1", "bits", 3, "bits"),
    ("gptq-v1", "checkpoint_format", "marlin", "marlin"),
    ("gptq-v1", "pack_dtype", "int16", "pack_dtype"),
    ("awq-24", "version", "gemv", "gemv"),
    ("auto-round-gptq", "packing_format", "auto_round:mlx", "packing_format"),
    ("auto-round-gptq", "data_type", "mx_fp", "data_type"),
    # Schemes that are not the tensors'.
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.num_bits", 8, FIRST),
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.group_size", 64, FIRST),
    ("ct-w4-128", f"{WEIGHT_ARGUMENTS}.symmetric", False, "weight_zero_point"),
    ("ct-w4-24-asymmetric", f"{WEIGHT_ARGUMENTS}.symmetric", True, "weight_zero_point"),
    ("ct-fp8-channel", f"{WEIGHT_ARGUMENTS}.strategy", "tensor", "weight_scale"),
    ("ct-fp8-tensor", f"{WEIGHT_ARGUMENTS}.strategy", "channel", "weight_scale"),
    ("ct-w8a8-dynamic", f"{WEIGHT_ARGUMENTS}.type", "float", FIRST),
    ("ct-w4-128", "ignore", [], "lm_head"),
    ("ct-fp8-channel", "ignore", ["lm_head", DOWN], DOWN),
    ("fp8-block-ragged", "weight_block_size", [64, 64], "weight_scale_inv"),
    ("fp8-tensor", "ignored_layers", ["lm_head"], UP),
    ("fp8-tensor", "activation_scheme", "static", "input_scale"),
    ("gptq-v1", "bits", 8, FIRST),
    ("gptq-v1", "group_size", 32, FIRST),
    ("gptq-v1", "lm_head", True, "lm_head"),
    ("gptq-dynamic-head", "dynamic", {}, UP),
    ("awq-24", "modules_to_not_convert", None, "k_proj"),
    ("auto-round-mixed", "extra_config", {}, DOWN),
    # Only the zero points of a symmetric checkpoint can tell that the label is wrong.
    ("auto-round-gptq", "packing_format", "auto_round:gptqmodel", "qzeros"),
    ("auto-round-as-gptq", "checkpoint_format", "gptq_v2", "qzeros"),
]


@pytest.mark.parametrize(("dialect", "path", "value", "word"), cases(WRONG_CONFIGS), ids=str)
def test_wrong_config(tmp_path, dialect, path, value, word):
    *parents, key = ["quantization_config", *path.split(".")]
    with editing_json(copy_of(dialect, tmp_path) / "config.json") as config:
        for parent in parents:
            config = config[parent]
        config[key] = value
    assert_refused(tmp_path, word)


@pytest.mark.parametrize("dialect", ["ct-w4-128", "fp8-block-ragged", "gptq-v1", "awq-24"])
def test_quantized_tensors_without_their_config(tmp_path, dialect):
    with editing_json(copy_of(dialect, tmp_path) / "config.json") as config:
        del config["quantization_config"]
    assert_refused(tmp_path, FIRST)


@pytest.mark.parametrize("dialect", ["ct-fp8-channel", "modelopt-side-file", "gptq-side-file"])
def test_config_over_a_layer_that_is_not_quantized(tmp_path, dialect):
    plain = stored_tensors(twins_of(dialect).plain)
    with editing_tensors(copy_of(dialect, tmp_path) / WEIGHTS) as tensors:
        for part in tensors_of(DOWN, tensors):
            del tensors[f"{DOWN}.{part}"]
        tensors[f"{DOWN}.weight"] = plain[f"{DOWN}.weight"].bfloat16()
    assert_refused(tmp_path, DOWN)


def test_zero_points_that_the_packer_overwrote(tmp_path):
    with editing_tensors(copy_of("gptq-v1-zero-0", tmp_path) / WEIGHTS) as tensors:
        tensors[f"{DOWN}.qzeros"][-1, -1] |= -1 << 8
    assert_refused(tmp_path, f"{DOWN}.qzeros", "overwrote")


def test_fp8_weight_without_a_scale_or_a_config(tmp_path):
    with editing_tensors(copy_of("neuron-fp8-tensor", tmp_path) / WEIGHTS) as tensors:
        del tensors[f"{DOWN}.scale"]
    assert_refused(tmp_path, DOWN)


@pytest.mark.parametrize(
    ("dialect", "name"),
    [("modelopt-side-file", "hf_quant_config.json"), ("gptq-side-file", "quantize_config.json")],
)
def test_damaged_side_file(tmp_path, dialect, name):
    path = copy_of(dialect, tmp_path) / name
    path.write_text(path.read_text()[:40])
    assert_refused(tmp_path, name)
