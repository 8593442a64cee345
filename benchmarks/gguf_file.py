"""Writes a SmolLM2 model's safetensors as a GGUF file in fp16: `gguf_file.py MODEL FILE`."""

import json
import re
import sys

import gguf
from safetensors.torch import load_file

from meshfit.model.source import model_folder


def write_gguf(model, path):
    folder = model_folder(model, ["*.json", "*.safetensors"])
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, values in load_file(folder / "model.safetensors").items():
        if re.search("[qk]_proj", name):  # llama.cpp rotates neighbours, and transformers halves.
            halves = values.view(-1, 2, head_dim // 2, values.shape[1])
            values = halves.transpose(1, 2).reshape(values.shape)
        values = values.half() if values.dim() == 2 else values.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    ids, special = content["model"]["vocab"], {each["content"] for each in content["added_tokens"]}
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
