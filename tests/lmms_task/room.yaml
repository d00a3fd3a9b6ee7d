# A local task. Each line of room.jsonl has `files` (images or a video), `question` and `answer`.
task: room
dataset_path: json
dataset_kwargs:
  data_files:
    test: room.jsonl
test_split: test
output_type: generate_until
doc_to_visual: !function room.visuals
doc_to_text: question
doc_to_target: answer
process_results: !function room.score
generation_kwargs:
  max_new_tokens: 16
metric_list:
  - metric: accuracy
    aggregation: mean
    higher_is_better: true
