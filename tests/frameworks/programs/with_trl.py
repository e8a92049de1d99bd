from common import main
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer
from with_trainer import SETTINGS, TOKENS, llama, observe


def train(folder):
    words = models.WordLevel({str(number): number for number in range(32)}, "0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", eos_token="1")
    data = Dataset.from_dict({"input_ids": TOKENS.tolist()})

    def make_trainer():
        arguments = SFTConfig(str(folder), **SETTINGS, bf16=False, loss_type="nll")
        return SFTTrainer(
            llama(), arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer
        )

    return observe(make_trainer, folder)


if __name__ == "__main__":
    main(train)
