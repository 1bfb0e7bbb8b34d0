"""Stock against patched, over tiny builds of transformers' language models.

Every tensor that is dropped must also come back with the bits that it had.
"""

import copy

import pytest
import torch
from support.recomputation import checked_recomputation
from support.tools import IS_STRESS, need_module

import nonlin

SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "emb_dim"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "n_inner", "ffn_dim", "hidden_dim"), 64),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 64),
    **dict.fromkeys(("shared_expert_intermediate_size", "ffn_hidden_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), 16),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "num_experts_per_tok": 2,
    "vocab_size": 64,
}
SETTINGS = (True, False), (False, False), (True, True)  # training, and autocast
IDS = torch.randint(2, 64, (2, 16), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore")


def results(model, autocast):
    torch.manual_seed(1)
    model.zero_grad()
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.autocast("cpu", enabled=autocast):
        output = model(input_ids=IDS, **more)[0].float()
    (output * torch.randn_like(output)).sum().backward()
    return {"output": output.detach(), **{k: p.grad for k, p in model.named_parameters()}}


def build(transformers, kind):
    """None if the stock model cannot be made tiny and trained in this way."""
    try:
        usual = transformers.AutoConfig.for_model(kind)
        sizes = {key: value for key, value in SIZES.items() if key in vars(usual)}
        config = transformers.AutoConfig.for_model(kind, **sizes)
        with torch.device("meta"):
            if transformers.AutoModel.from_config(config).num_parameters() > 3e6:
                return None
        model = transformers.AutoModel.from_config(config)
        found = [results(model.train(training), autocast) for training, autocast in SETTINGS]
        return model if all(each["output"].isfinite().all() for each in found) else None
    except Exception:
        return None


def differences(stock):
    """Each tensor's error, beside its own size or else a hundredth of the largest gradient's."""
    for training, autocast in SETTINGS:
        expected = results(copy.deepcopy(stock).train(training), autocast)
        floor = max(g.norm() for k, g in expected.items() if k != "output" and g is not None) / 100
        for recompute in (False, True):
            nonlin.patch(model := copy.deepcopy(stock).train(training), recompute=recompute)
            with checked_recomputation():
                ours = results(model, autocast)
            for key, found in ours.items():
                assert (found is None) == (expected[key] is None), key
                if found is not None:
                    error = (found - expected[key]).norm() / max(expected[key].norm(), floor)
                    if not error <= (0.05 if autocast else 1e-4):
                        yield key, training, autocast, recompute, float(error)


def test_outputs_and_every_gradient_are_the_stock_ones():
    transformers = need_module("transformers")
    names = transformers.models.auto.modeling_auto
    kinds, least = ["apertus", "gpt_oss", "bloom"], 3
    if IS_STRESS:
        tables = names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, names.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        kinds, least = sorted({*tables[0], *tables[1], "t5", "mt5"}), 100
    wrong = {}
    for kind in kinds:
        if (stock := build(transformers, kind)) is not None:
            try:
                wrong[kind] = next(differences(stock), None)
            except Exception as error:
                wrong[kind] = repr(error)
            print(kind, wrong[kind] or "agrees")
    print(f"{len(wrong)} architectures")
    assert {kind: each for kind, each in wrong.items() if each} == {}
    assert len(wrong) >= least
