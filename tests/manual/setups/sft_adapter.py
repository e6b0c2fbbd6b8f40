"""The reader's SFT adapter: it changes the model's output, and its tokenizer has an added token."""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def prepare(request):
    base = request.getfixturevalue("model_folders") / "chat"
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens(["<answer>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained("sft_adapter")
    tokenizer.save_pretrained("sft_adapter")
