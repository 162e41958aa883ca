"""Tiny checkpoints in diffusers' and transformers' formats."""

from pathlib import Path

import torch
import transformers
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "dog", "sat", "##s", "."]
ESM_TOKENS = [
    *("<cls>", "<pad>", "<eos>", "<unk>"),
    *"LAGVSERTIDPKQNFYMHWCXBUZO.-",
    *("<null_1>", "<mask>"),
]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_masked_lm(directory, family="bert", tokens=TOKENS):
    backend = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}))
    backend.normalizer = normalizers.Lowercase()
    backend.decoder = decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    roles = {f"{token[1:-1].lower()}_token": token for token in TOKENS[:5]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokens), max_position_embeddings=20, pad_token_id=0, **SIZES
    )
    model = transformers.AutoModelForMaskedLM.from_config(config)
    model.save_pretrained(directory)
    return model.eval()


def save_esm(directory, max_length=40):
    config = transformers.EsmConfig(
        vocab_size=len(ESM_TOKENS),
        max_position_embeddings=max_length + 4,
        position_embedding_type="rotary",
        token_dropout=True,
        pad_token_id=ESM_TOKENS.index("<pad>"),
        mask_token_id=ESM_TOKENS.index("<mask>"),
        intermediate_size=32,
        initializer_range=0.3,
        **SIZES,
    )
    torch.manual_seed(0)
    model = transformers.EsmForMaskedLM(config)
    model.save_pretrained(directory)
    vocabulary_path = Path(directory, "vocab.txt")
    vocabulary_path.write_text("\n".join(ESM_TOKENS))
    transformers.EsmTokenizer(str(vocabulary_path)).save_pretrained(directory)
    return model.eval()


def save_diffusers_unet(directory, **scheduler):
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    DDPMPipeline(unet, DDPMScheduler(**scheduler)).save_pretrained(directory)
    return unet.eval()


def save_vision_model(directory):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(directory)
