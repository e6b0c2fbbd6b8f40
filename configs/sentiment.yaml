# Teaches distilgpt2 to write positive text, with a sentiment classifier as the reward, in a few minutes on a CPU.
model:
  model: distilbert/distilgpt2
  rewards:
    - class_path: grpo_lightning.RewardModel
      init_args:
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: POSITIVE
        name: positive
  objective:
    beta: 0.05  # The KL penalty keeps the text readable English.
  sampling:
    num_generations: 8
    max_completion_length: 16
  learning_rate: 3.0e-5
data:
  train:
    [The film was, This restaurant is, My day has been, The hotel room was, I think the book is, Our new neighbours are,
     The concert last night was, This phone is, The weather today is, My first week at work was, The ending of the story is,
     The food here tastes, That lecture was, The journey home was, Her latest album is, The customer service was]
  val: [The play was, This laptop is, My holiday has been, The coffee here is, I found the museum, The new teacher is]
  prompts_per_step: 4
trainer:
  max_steps: 24
  gradient_clip_val: 1.0
  enable_model_summary: false
