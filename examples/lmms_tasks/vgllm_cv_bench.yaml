# CV-Bench with the prompt and the mean that VG-LLM's evaluation uses.
task: vgllm_cv_bench
dataset_path: nyu-visionx/CV-Bench
test_split: test
output_type: generate_until
doc_to_visual: !function cv_bench.visuals
doc_to_text: !function cv_bench.prompt
doc_to_target: answer
process_results: !function cv_bench.mark
generation_kwargs:
  max_new_tokens: 16
  temperature: 0
metric_list:
  - metric: accuracy
    aggregation: !function cv_bench.combined
    higher_is_better: true
