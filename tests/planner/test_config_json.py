"""The expected counts of parameters are those of transformers 5.27.1, on the meta device."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msl import MslError
from msl.planner import plan_job, search_layouts
from msl.planner.config_file import spellings
from msl.planner.job_file import read_job
from tests.planner.jobs import EXAMPLES, EXPERTS, toml
from tests.planner.test_job_file import comparable, error_of
from tools import check_models


def spelt(layers, width, heads, kv_heads, ffn, vocabulary, family, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
    } | more


LLAMA = spelt(32, 4096, 32, 8, 14336, 128256, "llama", head_dim=None)
GPT2 = {"n_layer": 48, "n_embd": 1600, "n_head": 25, "n_inner": None, "vocab_size": 50257}
QWEN = spelt(24, 2048, 16, 16, 5632, 151936, "qwen2_moe", num_experts=60, num_experts_per_tok=4)
QWEN |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
DEEPSEEK = spelt(61, 7168, 128, 128, 18432, 129280, "deepseek_v3", n_routed_experts=256)
DEEPSEEK |= {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
DEEPSEEK |= {"first_k_dense_replace": 3, "moe_layer_freq": 1, "q_lora_rank": 1536}
DEEPSEEK |= {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


@pytest.fixture
def configured(script):
    def write(config, **keys):
        text = config if isinstance(config, str) else json.dumps(config, indent=1)
        script(text, "jobs/model/config.json", "utf-8-sig", "\r\n")
        unset = dict.fromkeys(["layers", "width", "ffn_width", "heads", "vocabulary"])
        return script(toml(config="model", **unset | keys), "jobs/job.toml")

    return write


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (LLAMA, 8.03),
        ({"hidden_size": 1, "vision_config": {"hidden_size": 2}, "text_config": LLAMA}, 8.03),
        (GPT2, 1.56),
        (QWEN, 14.32),
        (DEEPSEEK, 671.03),
    ],
)
def test_a_config_json_gives_the_models_size(configured, config, billions):
    assert round(read_job(configured(config)).job.model.parameters / 1e9, 2) == billions


def test_a_config_json_and_the_jobs_own_keys_describe_the_same_model(configured):
    read, own = (
        comparable(configured(DEEPSEEK)).model,
        comparable(EXAMPLES / "experts-256.toml").model,
    )
    assert read.parameters == own.parameters
    assert [*map(read.layer_parameters, read.layers)] == [*map(own.layer_parameters, own.layers)]


def test_the_job_overrides_its_config(configured):
    config = QWEN | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}
    model = comparable(configured(config, layers=6)).model
    assert [layer.has_experts for layer in model.layers] == [False, False, False, True, False, True]
    assert comparable(configured(LLAMA, **EXPERTS)).model.expert_width == 14336


@pytest.mark.parametrize(
    ("config", "line", "words"),
    [
        (LLAMA | {"hidden_size": "4096"}, 4, "hidden_size must be an integer from"),
        ('{\n"a": 1,\n}', 3, "not valid JSON"),
        ("[]", 0, "holds no object"),
    ],
)
def test_an_error_in_a_config_json_is_blamed_on_that(configured, config, line, words):
    error = error_of(configured(config))
    assert (error.site, words in error.message) == (("jobs/model/config.json", line), True)


def test_ffn_width_overrides_a_config_whose_experts_have_no_width_of_their_own(configured):
    mixtral = (EXAMPLES / "mixtral.json").read_text()
    assert comparable(configured(mixtral, ffn_width=1024)).model.expert_width == 1024


def test_llama_4_has_two_widths_and_a_shared_expert(configured):
    scout = spelt(48, 5120, 40, 8, 8192, 202048, "llama4_text", intermediate_size_mlp=16384)
    model = comparable(configured(scout | {"interleave_moe_layer_step": 2})).model
    dense, sparse = model.layers[:2]
    assert (dense.mlp_width, model.expert_width, sparse.mlp_width) == (16384, 8192, 8192)


def test_experts_in_an_unknown_spelling_are_not_taken_for_a_dense_model(configured):
    config = LLAMA | {"routed_experts": 64, "routes": 6}
    assert "routed_experts describes experts in a" in error_of(configured(config)).message
    assert comparable(configured(config, **EXPERTS)).model.experts == 8
    assert comparable(configured(config, experts=0)).model.experts == 0


def test_a_value_that_neither_file_has(configured):
    error = error_of(configured(LLAMA | {"vocab_size": None}))
    assert "model.vocabulary is missing, and jobs/model/config.json has no vocab_size" in (
        error.message
    )


SMALL = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 2}
SMALL |= {"num_hidden_layers": 6, "intermediate_size": 640, "vocab_size": 2000}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
MAMBA = {"mamba_num_heads": 12, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
FAMILIES = {
    "nemotron_h": MAMBA | ROUTED | {"hybrid_override_pattern": "M*E-ME", "moe_latent_size": 128},
    "qwen3_next": ROUTED | {"num_experts": 8, "full_attention_interval": 3, "mlp_only_layers": [1]},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 4},
    "granitemoehybrid": {
        "layer_types": ["mamba", "mamba", "attention"] * 2,
        "num_local_experts": 0,
    },
    "falcon_h1": {"mamba_d_ssm": 512, "mamba_n_heads": 8},
    "lfm2": {"full_attn_idxs": [2, 5], "block_ff_dim": 1200},
    "minimax": {"num_local_experts": 4},
    "kimi_linear": LATENT
    | {
        "pad_token_id": 0,
        "num_experts": 8,
        "linear_attn_config": {
            "full_attn_layers": [3, 6],
            "kda_layers": [1, 2, 4, 5],
            "num_heads": 4,
        },
    },
    "deepseek_v32": LATENT | {"n_routed_experts": 8, "q_lora_rank": 96, "index_n_heads": 4},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_layer_end_index": 3},
    "glm4_moe_lite": LATENT | {"n_routed_experts": 8, "mlp_layer_types": ["sparse", "dense"] * 3},
    "llama4_text": {"num_local_experts": 4, "moe_layers": [1, 4]},
    "laguna": {"num_experts": 8, "num_attention_heads_per_layer": [6, 8, 8] * 2},
    "gemma3n_text": {
        "intermediate_size": [512, 768] * 3,
        "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": 2000,
    },
    "gemma4_text": {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "gemma2": {},
    "olmoe": {"num_experts": 8},
    "arcee": {},
    "starcoder2": {},
    "qwen3": {},
}
BUILT = {
    "nemotron_h": 16_169_800,
    "qwen3_next": 39_390_720,
    "jamba": 17_246_816,
    "granitemoehybrid": 13_957_504,
    "falcon_h1": 13_091_856,
    "lfm2": 11_001_472,
    "minimax": 22_637_568,
    "kimi_linear": 60_211_728,
    "deepseek_v32": 69_502_272,
    "ernie4_5_moe": 58_437_528,
    "glm4_moe_lite": 56_851_200,
    "llama4_text": 89_132_928,
    "laguna": 34_359_208,
    "gemma3n_text": 20_288_352,
    "gemma4_text": 15_625_088,
    "gemma2": 14_638_464,
    "olmoe": 39_311_232,
    "arcee": 6_849_408,
    "starcoder2": 6_098_688,
    "qwen3": 10_684_800,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_the_size_that_transformers_builds(configured, family):
    read = read_job(configured(SMALL | {"model_type": family} | FAMILIES[family]))
    assert read.job.model.parameters == pytest.approx(BUILT[family], rel=0.005)
    assert read.warnings == ()


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("hybrid_layers", 51.6),
        ("linear_attention", 20.2),
        ("no_activation_key", 57.2),
        ("defaults_omitted", 353.5),
        ("defaults_omitted_then_vocabulary", 353.5),
        ("layer_list", 28.9),
        ("top_k_spelling", 36.4),
    ],
)
def test_the_files_from_the_field(shared, name, millions):
    model = read_job(shared / "corpus" / "field" / f"{name}.toml").job.model
    assert round(model.parameters / 1e6, 1) == millions


@pytest.mark.parametrize(
    ("config", "built"),
    [
        ({"model_type": "mamba", "num_hidden_layers": 7, "hidden_size": 1536}, 181_644_288),
        ({"model_type": "mamba", "num_hidden_layers": 7, "expand": 4}, 91_413_504),
        (
            {"model_type": "gpt_bigcode", "n_layer": 7, "multi_query": False}
            | {"num_key_value_heads": 1},
            89_000_448,
        ),
    ],
)
def test_a_size_that_follows_from_others_is_no_fixed_default(configured, config, built):
    assert read_job(configured(config)).job.model.parameters == pytest.approx(built, rel=0.005)


def test_falcons_first_names_and_keys_give_the_same_model(configured):
    shape = {"hidden_size": 512, "n_layer": 2, "n_head": 8}
    for old, new in (
        ({"model_type": "RefinedWebModel"}, {}),
        (
            {"model_type": "RefinedWeb", "n_head_kv": 2},
            {"new_decoder_architecture": True, "num_kv_heads": 2},
        ),
    ):
        model = comparable(configured(shape | old)).model
        assert model == comparable(configured(shape | new | {"model_type": "falcon"})).model


def test_a_newer_unknown_family_without_an_activation_is_guessed_to_be_gated(configured):
    novel = LLAMA | {"model_type": "novel"}
    for keys in {"rms_norm_eps": 1e-5}, {"n_experts": 8, "num_selected_experts": 2}:
        read = read_job(configured(novel | keys))
        assert read.job.model.gated and "gated = true" in read.warnings[0].message
        assert not read_job(configured(novel | keys | {"hidden_act": "gelu"})).job.model.gated


def test_a_nested_text_model_takes_its_familys_defaults(configured):
    nested = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}
    read = read_job(configured(nested | {"vision_config": {"hidden_size": 1024}}))
    assert round(read.job.model.parameters / 1e9, 2) == 6.74
    guess, uncounted = read.warnings
    assert (
        "tie_word_embeddings is missing" in guess.message and "vision_config" in uncounted.message
    )


def test_a_null_cancels_the_familys_default(configured):
    def kv_heads(**keys):
        return (
            comparable(configured({"model_type": "mistral"} | keys))
            .model.layers[0]
            .attention.kv_heads
        )

    assert (kv_heads(), kv_heads(num_key_value_heads=None)) == (8, 32)


def warnings_of(file):
    return [(each.code, each.message) for each in read_job(file).warnings]


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ({"add_cross_attention": True}, "model-unread", "does not read add_cross_attention"),
        ({"adapter_rank": 8}, "model-unread", "does not read adapter_rank"),
        ({"ffn_hidden_size": 100}, "model-unread", "does not read ffn_hidden_size"),
        (
            {"per_layer_config": {"3": {"state_dim": 4}}},
            "model-unread",
            "per_layer_config.state_dim",
        ),
        ({"layer_types": ["hyena"] * 32}, "model-unread", 'layer_types has layers of type "hyena"'),
        ({"layer_types": ["mamba"] * 32}, "model-unread", 'layer_types has layers of type "mamba"'),
        (
            {"num_nextn_predict_layers": 1},
            "model-unread",
            "num_nextn_predict_layers are not counted",
        ),
        (
            {"model_type": "novel"},
            "model-guessed",
            "gated = false; tied_embeddings = true; head_width",
        ),
    ],
)
def test_what_is_not_read_or_is_guessed_is_named(configured, keys, code, words):
    [(found, message)] = warnings_of(configured(LLAMA | keys))
    assert found == code and words in message


def test_keys_that_change_no_size_are_not_named(configured):
    others = {"max_position_embeddings": 8192, "sliding_window": 4096, "mlp_bias": True}
    others |= {"rope_scaling": {"factor": 8}, "layer_norm_eps": 1e-5, "pretraining_tp": 1}
    assert warnings_of(configured(LLAMA | others)) == []


def test_the_jobs_own_keys_settle_a_guess(configured):
    settled = {"gated": True, "tied_embeddings": False, "attention_parameters": 1 << 25}
    assert warnings_of(configured(LLAMA | {"model_type": "novel"}, **settled)) == []


def test_a_warning_reaches_the_plan_the_search_and_a_failed_check(configured):
    config = LLAMA | {"num_hidden_layers": 2, "adapter_rank": 8}
    [unread] = plan_job(configured(config), tune=False).warnings
    assert unread.site == ("jobs/model/config.json", len(config) + 1)
    assert unread in search_layouts(configured(config, tp=8)).warnings
    with pytest.raises(MslError, match=r"bad-layout(.|\n)*adapter_rank"):
        plan_job(configured(config, tp=3))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"layer_types": ["full_attention"]},
            "layer_types describes 1 layer, but the model has more",
        ),
        ({"layer_types": "full"}, "layer_types must be a list"),
        ({"mlp_layer_types": ["wide"] * 24}, "mlp_layer_types must be a list of"),
        ({"num_experts": [8, 16] * 12}, "num_experts has different values"),
        ({"per_layer_config": {"first": {}}}, "per_layer_config must be an object of objects"),
    ],
)
def test_a_bad_list_is_named(configured, keys, words):
    assert words in error_of(configured(QWEN | keys)).message


@settings(max_examples=10, derandomize=True, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.lists(st.booleans(), min_size=24, max_size=24))
def test_each_way_to_list_the_expert_layers_gives_the_same_model(configured, sparse):
    ways = (
        {"moe_layer_freq": list(map(int, sparse))},
        {"moe_layer_freq": sparse},
        {"mlp_layer_types": ["sparse" if each else "dense" for each in sparse]},
        {"moe_layers": [n for n, each in enumerate(sparse) if each]},
        {"mlp_only_layers": [n for n, each in enumerate(sparse) if not each]},
    )
    for keys in ways:
        layers = read_job(configured(QWEN | keys)).job.model.layers
        assert [layer.has_experts for layer in layers] == sparse


VALUES = st.sampled_from(
    [None, 0, -1, 3, 1 << 40, 0.5, True, "", "x", [], [1], [[]], ["x"], {"a": 1}]
)
KEYS = st.sampled_from(sorted({key for keys in spellings().values() for key in keys}))


@settings(max_examples=60, derandomize=True, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.sampled_from(sorted(FAMILIES)), st.dictionaries(KEYS, VALUES, min_size=1, max_size=3))
def test_any_value_gives_a_model_or_an_error(configured, family, damage):
    file = configured(SMALL | {"model_type": family} | FAMILIES[family] | damage)
    try:
        assert read_job(file).job.model.parameters > 0
    except MslError as error:
        assert error.code == "bad-job"


@pytest.mark.parametrize(
    ("extra", "outcome"), [([384], "right"), ([3], "WRONG BUFFER"), ([384, 384], "WRONG")]
)
def test_the_comparison_with_transformers_can_fail(extra, outcome):
    layer = [[384, 384], [128, 384], [128, 384], [384, 384], [640, 384], [640, 384], [384, 640]]
    shapes = {f"layers.0.{n}": shape for n, shape in enumerate([*layer, extra])}
    shapes |= {"embedding": [2000, 384], "head": [2000, 384]}
    config = SMALL | {"model_type": "llama", "num_hidden_layers": 1}
    assert check_models.compare(check_models.Case("llama", "", config, shapes))[0] == outcome
