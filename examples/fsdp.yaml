# Shards a model's weights, gradients and optimizer state over the processes:
#
#   accelerate launch --config_file examples/fsdp.yaml --num_processes 8 -m transformers_xl train \
#       --preset transfo-xl-wt103 --train-file wiki.train.tokens --output-dir wt103
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: "no"
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # A run can then resume on another number of processes.
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
