"""A small image-text model with random weights: an index that costs nothing, and is not SigLIP."""

import torch
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer


def write_clip(folder, seed=0):
    torch.manual_seed(seed)
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer({word: number for number, word in enumerate(words)}, [])
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    text = sizes | {"vocab_size": len(words), "bos_token_id": 52, "eos_token_id": 53}
    vision = sizes | {"image_size": 32, "patch_size": 8}
    config = CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
    CLIPModel(config).save_pretrained(folder)
    square = {"height": 32, "width": 32}
    images = CLIPImageProcessor(size=square, crop_size=square)
    CLIPProcessor(images, tokenizer).save_pretrained(folder)
    return folder
