"""Small copies of the Hub's released folders, written as transformers' conversion scripts wrote those.

The scripts assign NumPy transposes to the parameters and `torch.save` the state dict, in 2019's format. So matrices are
stored as transposed views, and a tied tensor under each of its names. Names and shapes are transformers' own.
"""

import json
import pickle
import shutil
from collections import Counter, OrderedDict

import torch
import transformers
from helpers import REFERENCE, ROOT, case_json, randomise, story

DATA = ROOT.parent / "shared" / "data"
SAMPLING = {"task_specific_params": {"text-generation": {"do_sample": True, "max_length": 250}}}
XLNET_SIZES = {"d_model": 16, "d_head": 8, "d_inner": 24, "n_head": 2, "n_layer": 2}
XLNET_CONFIG = json.loads("""{
    "architectures": ["XLNetLMHeadModel"], "attn_type": "bi", "bi_data": false, "bos_token_id": 1, "clamp_len": -1,
    "dropout": 0.1, "end_n_top": 5, "eos_token_id": 2, "initializer_range": 0.02, "layer_norm_eps": 1e-12,
    "mem_len": null, "model_type": "xlnet", "pad_token_id": 5, "reuse_len": null, "same_length": false,
    "start_n_top": 5, "summary_activation": "tanh", "summary_last_dropout": 0.1, "summary_type": "last",
    "summary_use_proj": true, "untie_r": true, "vocab_size": 32000
}""")
FOREIGN_WORDS = ["–", "café", "à", "'Enquêtes", "°", "大"]


def transfo_xl_wt103(folder):
    """With the weights of `txl-hf4`, so that what transformers 4 computed from them still holds."""
    config = case_json("txl-hf4", "config.json") | SAMPLING | {"dropout": 0.1}
    del config["torch_dtype"], config["transformers_version"]
    _write_json(folder / "config.json", config)
    weights = torch.load(REFERENCE / "txl-hf4/pytorch_model.bin")
    _write_weights(folder, weights, lambda name: "_net." in name or "CoreNet" in name or "_projs." in name)

    counts = Counter([*story(200).split(), *FOREIGN_WORDS, "<unk>", "<formula>", "@-@", ",", "The", "It", "was"])
    words = ["<eos>", *(word for word, _ in counts.most_common())]
    words += [f"word{index}" for index in range(len(words), config["vocab_size"])]
    words = [word.encode().decode("latin-1") for word in words]  # The script opened Python 2's pickle like this.
    vocabulary = {"counter": Counter(words), "special": ["<eos>"], "min_freq": 0, "max_size": None, "lower_case": False}
    vocabulary |= {"delimiter": None, "vocab_file": None, "idx2sym": words, "eos_idx": 0}
    vocabulary["sym2idx"] = OrderedDict((word, index) for index, word in enumerate(words))
    torch.save(vocabulary, folder / "vocab.bin", _use_new_zipfile_serialization=False)
    (folder / "vocab.pkl").write_bytes(pickle.dumps(vocabulary, protocol=3))
    return folder


def xlnet_base_cased(folder):
    """With the real vocabulary where ../shared has it."""
    _xlnet(folder, SAMPLING | {"ff_activation": "gelu"})
    special_ids = {name: value for name, value in XLNET_CONFIG.items() if name.endswith("_token_id")}
    _write_json(folder / "generation_config.json", {"_from_model_config": True, **special_ids})
    for file in list(DATA.glob("xlnet-spiece/*")) or [REFERENCE / "spiece.model"]:
        shutil.copyfile(file, folder / file.name)
    return folder


def chinese_xlnet_base(folder):
    _xlnet(folder, {"ff_activation": "relu", "output_past": True})
    for file in DATA.glob("hub-configs/chinese-xlnet-base/*"):
        if file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    return folder


def _xlnet(folder, own_config):
    config = XLNET_CONFIG | XLNET_SIZES | own_config
    if not DATA.exists():
        config["vocab_size"] = case_json("xlnet-tf-pretrain", "xlnet_config.json")["n_token"]
    _write_json(folder / "config.json", config)
    weights = randomise(transformers.XLNetLMHeadModel(transformers.XLNetConfig(**config))).state_dict()
    _write_weights(folder, weights, lambda name: ".ff." in name)


def _write_weights(folder, weights, is_transposed):
    by_address, stored = {}, OrderedDict()
    for name, tensor in weights.items():
        array = tensor.numpy().T.copy().T if is_transposed(name) else tensor.numpy().copy()
        stored[name] = by_address.setdefault(tensor.data_ptr(), torch.from_numpy(array)).detach()
    torch.save(stored, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


REPLICAS = {
    "transfo-xl/transfo-xl-wt103": transfo_xl_wt103,
    "xlnet/xlnet-base-cased": xlnet_base_cased,
    "hfl/chinese-xlnet-base": chinese_xlnet_base,
}
