"""The names that transformers, TRL, PEFT and nanoGPT give to our settings. They are never accepted, only answered.

docs/names.md shows these tables, and a test keeps the two in agreement.
"""

from typing import NamedTuple


class Row(NamedTuple):
    theirs: str  # one name or several, with spaces between
    ours: str | None  # None if we have no such setting
    remark: str = ""  # our names stand in backticks, so that a message can spell them as flags


Table = tuple[Row, ...]
USE_FORWARD = "Use transformer.forward(model.params, tokens, model.config)."
USE_A_LOSS = "For a loss, use language_model_loss or cross_entropy. Neither shifts the targets."

# Recipe keys. "fit.loss" is the argument `loss` of `fit`.
TRAINING = (
    Row("model_name_or_path model_name pretrained_model_name_or_path init_from", "init"),
    Row("model_revision", "revision"),
    Row("output_dir out_dir run_name", "out"),
    Row(
        "dataset dataset_name train_dataset train_file data_files",
        "data",
        "It takes files, or in Python a table, but no Hub dataset name.",
    ),
    Row("eval_dataset validation_file", "val_data"),
    Row("validation_split_percentage test_size", "val_fraction", "It is a fraction, such as 0.05."),
    Row("dataset_text_field text_column_name text_column", "text_field"),
    Row("label_column_name label_column", "label_field"),
    Row("tokenizer_name processing_class", "tokenizer"),
    Row("mlm_probability", "mask_rate"),
    Row("max_steps max_iters", "steps"),
    Row("num_train_epochs num_epochs", "epochs"),
    Row(
        "per_device_train_batch_size per_device_eval_batch_size train_batch_size",
        "batch_size",
        "It is the global batch size, over all devices and all gradient accumulation steps.",
    ),
    Row(
        "gradient_accumulation_steps grad_accum",
        "micro_batches",
        "It splits `batch_size` into parts, and does not multiply it.",
    ),
    Row("bf16 torch_dtype mixed_precision", "dtype", "Set it to bfloat16, which is the default on an accelerator."),
    Row("fp16", "dtype", "There is no float16 training, so set it to bfloat16."),
    Row("lr", "optimizer.learning_rate"),
    Row("wd", "optimizer.weight_decay"),
    Row("optim", "optimizer.name"),
    Row("adam_beta1", "optimizer.beta1"),
    Row("adam_beta2", "optimizer.beta2"),
    Row("max_grad_norm grad_clip", "optimizer.clip"),
    Row("lr_scheduler_type decay_lr", "optimizer.schedule"),
    Row("warmup_iters warmup_ratio", "optimizer.warmup_steps", "It is a number of steps."),
    Row("min_lr min_lr_rate", "optimizer.final_fraction", "It is a fraction of the peak learning rate."),
    Row("lr_decay_iters", "steps", "The schedule always spans the whole run."),
    Row("param_groups embedding_lr", "optimizer.multipliers", "It scales the learning rate of some of the weights."),
    Row("use_ema", "ema_decay", "Give the decay of the moving average, such as 0.999."),
    Row("logging_steps log_interval", "log_every"),
    Row("eval_steps eval_interval eval_strategy evaluation_strategy", "eval_every", "It is a number of steps."),
    Row("eval_iters", "eval_batches"),
    Row("save_steps save_strategy always_save_checkpoint", "checkpoint_every", "It is a number of steps."),
    Row("save_total_limit", "keep_checkpoints"),
    Row("metric_for_best_model", "best_metric"),
    Row("load_best_model_at_end", None, "The best checkpoint is always kept. Load it with --step best."),
    Row(
        "resume_from_checkpoint resume",
        None,
        "A run resumes when you start it again with the same `out`. To begin a new run from a checkpoint of another, "
        "use `branch` and `branch_step`.",
    ),
    Row("report_to wandb_log", "tracker", "Set it to wandb. TensorBoard logs are always written."),
    Row("use_peft peft_config lora_r r", "lora_rank", "A rank above 0 turns LoRA on."),
    Row("lora_target_modules target_modules", None, "LoRA adapts every linear layer of the blocks."),
    Row("lora_dropout", None, "LoRA has no dropout of its own."),
    Row("load_in_8bit load_in_4bit quantization_config", "quantize", "The only format is int8."),
    Row("beta", None, "DPO's beta is `preference_beta`, and GRPO's is `kl_penalty`."),
    Row("reward_funcs", None, "Give --reward a Python file that defines the function, or pass it to `fit.reward`."),
    Row("ref_model", None, "The reference model is always the one in `init`."),
    Row("loss_type", None, "DPO uses the sigmoid loss, and GRPO the dapo loss."),
    Row("num_iterations epsilon epsilon_high", None, "GRPO makes one update for each batch, so it never clips."),
    Row("num_generations", "generations"),
    Row("max_completion_length", "max_new_tokens"),
    Row("lmbda", None, "Distillation always trains on the student's own samples."),
    Row("teacher_model_name_or_path teacher_model", "teacher"),
    Row(
        "eval_only do_eval",
        None,
        "A run validates by default. To score a model without training, use transformer eval.",
    ),
    Row("packing", None, "Texts and chats are always packed."),
    Row(
        "assistant_only_loss completion_only_loss", None, "The loss always counts only the answers of chats and pairs."
    ),
    Row("deepspeed zero_stage fsdp_config", "mesh.fsdp", "Give the number of devices to shard the weights over."),
    Row("tp_size tensor_parallel_size", "mesh.tensor"),
    Row("cp_size context_parallel_size", "mesh.sequence"),
    Row("compile torch_compile", None, "The training step is always compiled."),
    Row("device use_cpu no_cuda", None, "JAX chooses the device. Set JAX_PLATFORMS=cpu to stay on the CPU."),
    Row("compute_loss_func", "fit.loss"),
    Row("compute_metrics", "fit.validate"),
    Row("optimizers", "fit.optimizer", "It takes an Optax optimizer."),
    Row("data_collator get_batch", "fit.batches", "It is a function from the step to a batch."),
    Row("requires_grad freeze", "optimizer.multipliers", "A factor of 0 freezes a weight."),
    Row("callback", "fit.callbacks"),
)

# Fields of Config.
MODEL = (
    Row("num_hidden_layers n_layer n_layers layers depth", "num_layers"),
    Row("hidden_size n_embd dim", "d_model"),
    Row("num_attention_heads n_head n_heads heads", "num_heads"),
    Row("num_key_value_heads n_kv_head n_kv_heads", "num_kv_heads"),
    Row("intermediate_size n_inner ffn_dim moe_intermediate_size", "d_ff"),
    Row(
        "max_position_embeddings n_positions block_size max_length max_seq_length max_seq_len seq_len context_length",
        "max_len",
    ),
    Row("hidden_act activation_function", "activation"),
    Row("rms_norm_eps layer_norm_eps layer_norm_epsilon", "norm_eps"),
    Row("tie_word_embeddings", "tie_embeddings"),
    Row("sliding_window", "window"),
    Row("position_embedding_type rope", "positions", "Set it to rotary for RoPE."),
    Row("original_max_position_embeddings", "rope_original_len"),
    Row("attention_bias", "qkv_bias"),
    Row("attn_logit_softcapping", "attention_cap"),
    Row("final_logit_softcapping", "logit_cap"),
    Row("num_local_experts n_routed_experts", "num_experts"),
    Row("num_experts_per_tok", "experts_per_token"),
    Row("norm_topk_prob", "normalize_gates"),
    Row("router_aux_loss_coef", "balance_weight"),
    Row("hidden_dropout_prob resid_pdrop embd_pdrop", "dropout"),
    Row("attention_probs_dropout_prob attn_pdrop", "attention_dropout"),
    Row("classifier_dropout", "head_dropout"),
    Row("initializer_range", "init_std"),
    Row("type_vocab_size", "num_token_types"),
    Row("is_decoder is_causal", "causal"),
    Row("is_encoder_decoder num_encoder_layers", "encoder_layers", "Give the number of the encoder's layers."),
    Row("decoder_start_token_id", "start_token"),
    Row("num_labels id2label", "labels", "Give the names of the labels, in order."),
    Row(
        "gradient_checkpointing activation_checkpointing",
        "remat",
        "Set it to full for gradient checkpointing of every block.",
    ),
    Row("attn_implementation flash_attention", "attention", "The default, auto, uses flash attention if it can."),
)

RECIPE = (*TRAINING, *(row._replace(ours=f"model.{row.ours}") for row in MODEL))

# Arguments of Model.generate, and flags of the generate and chat commands.
GENERATE = (
    Row("do_sample", "temperature", "A temperature of 0 is greedy, and one above 0 samples."),
    Row("num_beams", "beams"),
    Row("max_length max_tokens max_completion_length", "max_new_tokens", "It does not count the prompt."),
    Row("min_length", "min_new_tokens", "It does not count the prompt."),
    Row("num_return_sequences num_samples", None, "Repeat the prompt once for each sample."),
    Row("stop_strings stopping_criteria", "stop", "It takes strings."),
    Row("eos_token_id", None, "Generation ends at the tokenizer's end tokens, or at a string in `stop`."),
    Row("pad_token_id attention_mask", None, "Prompts of different lengths need no padding."),
    Row("forced_bos_token_id", "first_tokens"),
    Row("forced_eos_token_id", "last_token"),
    Row("generation_config", "folder_settings", "It says whether the model's generation_config.json applies."),
    Row("input_ids inputs", "prompts", "Each prompt is a text, a list of token ids or a list of messages."),
    Row(
        "start", None, "This is nanoGPT's prompt. In Python it is the first argument, and in the shell it is --prompt."
    ),
    Row("apply_chat_template add_generation_prompt", "chat"),
    Row("streamer", None, "Model.stream gives the text piece by piece."),
    Row("use_cache", None, "Generation always uses the KV cache."),
)

# Arguments of the pure function `generate`.
GENERATE_ARRAYS = (
    Row("input_ids idx", "tokens"),
    Row("attention_mask", "mask"),
    Row("do_sample", "temperature", "A temperature of 0 is greedy, and one above 0 samples."),
    Row("max_length", "max_new_tokens", "It does not count the prompt."),
    Row("eos_token_id", "end_ids"),
    Row("pad_token_id", "pad_id"),
    Row("seed prng_key", "key", "Pass jax.random.key(seed)."),
    Row("num_return_sequences", None, "Repeat a row of `tokens` once for each sample."),
    Row("num_beams", None, "For beam search, use Model.generate(prompts, beams=4)."),
    Row("use_cache", None, "Generation always uses the KV cache."),
)

FORWARD = (
    Row("input_ids idx", "tokens"),
    Row("inputs_embeds", "embeddings"),
    Row("position_ids", "positions"),
    Row("past_key_values use_cache", "cache", "Make a KV cache with init_cache, and pass on the one in each Output."),
    Row("output_hidden_states", "capture", 'The site "resid" is the output of each block.'),
    Row("output_attentions", "capture", 'The site "attn_weights" holds the attention weights.'),
    Row("logits_to_keep", "logits", 'Set it to "last" for the logits of the last token only.'),
    Row("labels targets", None, USE_A_LOSS),
    Row("decoder_input_ids", "tokens", "The encoder's input goes in `source`."),
    Row("encoder_hidden_states", "source"),
    Row("encoder_attention_mask", "source_mask"),
    Row("train training deterministic", "dropout_key", "Dropout runs only if you pass a key."),
    Row("return_dict", None, "The result is always an Output."),
)

# Arguments of `load`, and flags of the commands that load a model.
LOAD = (
    Row("pretrained_model_name_or_path model_name_or_path", None, "The model's name or path is the first argument."),
    Row("torch_dtype", "dtype"),
    Row("load_in_8bit load_in_4bit quantization_config", "quantize", "The only format is int8."),
    Row("device_map device", None, "A model loads onto JAX's first device. A mesh shards it over several."),
    Row("attn_implementation", None, "The attention kernel is chosen for the device."),
    Row("trust_remote_code", None, "Code in a model directory is never run. Your own layers go in `parts`."),
    Row("token", None, "Run hf auth login, or set HF_TOKEN."),
    Row("cache_dir", None, "Set HF_HOME to choose where models are downloaded."),
    Row("local_files_only", None, "Set HF_HUB_OFFLINE=1."),
)

# Names in the package itself, in lower case.
PACKAGE = (
    Row(
        "automodel automodelforcausallm from_pretrained pipeline", "load", "It gives a `Model`, which has a tokenizer."
    ),
    Row("autotokenizer", "Tokenizer", "A model's own is model.tokenizer."),
    Row("autoconfig gptconfig", "Config"),
    Row("trainer sfttrainer dpotrainer grpotrainer", "fit"),
    Row("trainingarguments sftconfig dpoconfig grpoconfig loraconfig", "Recipe"),
)

# Methods and attributes of Model, Tokenizer and Output.
ATTRIBUTES = (
    Row("save_pretrained", None, 'Use model.save(path, format="hf"), which saves the tokenizer too.'),
    Row("parameters named_parameters state_dict", None, "The weights are the dict model.params."),
    Row("to cuda eval", None, "A model is already on JAX's device, and runs without dropout."),
    Row("forward", None, USE_FORWARD),
    Row("apply_chat_template", None, "Use tokenizer.encode_chat(messages)."),
    Row("batch_decode", None, "Use tokenizer.decode(ids) on each row."),
    Row("eos_token_id", None, "The ids that end a text are in tokenizer.end_ids."),
    Row("last_hidden_state", None, "The final hidden states are output.hidden."),
    Row("hidden_states attentions", None, 'Pass capture=["resid", "attn_weights"], and read output.activations.'),
    Row("past_key_values", None, "The KV cache is output.cache."),
    Row("loss", None, USE_A_LOSS),
)

# For a setting that is a choice: their words for a value, and ours.
VALUES = {
    "activation": (
        Row("swiglu", None, "For SwiGLU, set activation to silu and gated to true."),
        Row("geglu", None, "For GeGLU, set activation to gelu and gated to true."),
        Row("reglu", None, "For ReGLU, set activation to relu and gated to true."),
        Row("swish", "silu"),
        Row("gelu_new gelu_pytorch_tanh", "gelu_tanh"),
        Row("squared_relu", "relu2"),
    ),
    "norm": (Row("rmsnorm rms_norm", "rms"), Row("layernorm layer_norm", "layer")),
    "positions": (
        Row("rope", "rotary"),
        Row("nope", "none"),
        Row("absolute", "learned"),
        Row("alibi", None, "For ALiBi, set positions to none and give a score_mod."),
    ),
    "attention": (
        Row("flash flash_attention_2 sdpa", "auto", "It uses flash attention if it can."),
        Row("eager", "plain"),
    ),
    "dtype": (
        Row("bf16", "bfloat16"),
        Row("fp32", "float32"),
        Row("fp16 float16", "bfloat16", "There is no float16."),
    ),
    "objective": (
        Row("sft clm causal_lm", "next_token"),
        Row("mlm", "masked"),
        Row("seq2seq", "pairs"),
        Row("dpo", "preference"),
        Row("gkd", "distill"),
        Row("rl rlvr", "grpo"),
        Row("ner token_classification", "tag"),
        Row("qa question_answering", "span"),
        Row("regression", "classify", "Continuous labels make it a regression."),
    ),
    "schedule": (
        Row("linear", None, "For linear decay, set schedule to wsd, decay_fraction to 1 and final_fraction to 0."),
        Row("constant constant_with_warmup", None, "For a constant rate after the warm-up, set final_fraction to 1."),
        Row("warmup_stable_decay", "wsd"),
    ),
}
