"""Small image-text models with random weights: an index and a detector that cost nothing."""

import torch
import transformers
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def _tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({word: number for number, word in enumerate(words)}, [])


def write_clip(folder, seed=0):
    torch.manual_seed(seed)
    config = CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=16)
    CLIPModel(config).save_pretrained(folder)
    images = CLIPImageProcessor(size=SQUARE, crop_size=SQUARE)
    CLIPProcessor(images, _tokenizer()).save_pretrained(folder)
    return folder


def write_owl(folder, family="OwlViT"):
    """A detector of the same kind, with 16 boxes. `family` may also be Owlv2."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        text_config=TEXT | {"max_position_embeddings": 16}, vision_config=VISION, projection_dim=32
    )
    getattr(transformers, f"{family}ForObjectDetection")(config).save_pretrained(folder)
    images = getattr(transformers, f"{family}ImageProcessor")(size=SQUARE)
    getattr(transformers, f"{family}Processor")(images, _tokenizer()).save_pretrained(folder)
    return folder
