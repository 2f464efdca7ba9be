"""Every flag of megatron.training that an export does not compare or refuse, and its class."""

#: Carried over: an export checks them by the shapes of the tensors.
IN_THE_SHAPES = """
    add_bias_linear add_qkv_bias encoder_num_layers ffn_hidden_size group_query_attention
    kv_channels
    hidden_size kv_lora_rank make_vocab_size_divisible_by max_position_embeddings
    moe_ffn_hidden_size moe_layer_freq moe_router_enable_expert_bias moe_shared_expert_gate
    moe_shared_expert_intermediate_size multi_latent_attention normalization num_experts num_layers
    num_query_groups pad_vocab_size padded_vocab_size q_lora_rank qk_head_dim qk_layernorm
    qk_pos_emb_head_dim swiglu untie_embeddings_and_output_weights v_head_dim vocab_extra_ids
    vocab_size attention_output_gate experimental_attention_variant hybrid_layer_pattern
    hybrid_override_pattern is_hybrid_model linear_attention_freq linear_conv_kernel_dim
    linear_key_head_dim linear_num_value_heads linear_value_head_dim mamba_head_dim mamba_num_heads
    mamba_state_dim moe_latent_size mtp_num_layers
"""

#: By the reason why the exported model does not depend on them.
HARMLESS = {
    "an old name, which Megatron turns into position_embedding_type": """
        add_position_embedding use_rotary_position_embeddings
    """,
    "read only with another position_embedding_type": """
        mrope_section relative_attention_max_distance relative_attention_num_buckets
    """,
    "how experts are trained and run, or read only with a refused flag": """
        moe_aux_loss_coeff moe_combine_bwd_dtype moe_deepep_num_sms moe_dispatch_fwd_dtype
        moe_enable_deepep moe_enable_routing_replay moe_ep_invariant_combine
        moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_extended_tp
        moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_grouped_gemm
        moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms
        moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs
        moe_hybridep_routing_map_mode moe_input_jitter_eps moe_layer_recompute
        moe_megakernel_backend moe_megakernel_backend_config moe_ncclep_static_shape
        moe_ncclep_zero_copy moe_pad_expert_input_to_capacity
        moe_pad_experts_for_cuda_graph_inference moe_paged_stash
        moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda
        moe_paged_stash_page_size moe_per_layer_logging moe_permute_fusion
        moe_permute_fusion_into_hybridep moe_router_aux_loss_fusion moe_router_bias_update_rate
        moe_router_dtype moe_router_force_biased moe_router_force_load_balancing moe_router_fusion
        moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_router_qb_num_bins
        moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
        moe_router_skip_muon moe_routing_trace_capture_hidden_states
        moe_routing_trace_capture_logits moe_routing_trace_dump_weights
        moe_routing_trace_max_training_iters moe_routing_trace_path moe_shared_expert_overlap
        moe_shortcut_disable_mtp moe_shortcut_parallel moe_shortcut_post_norm
        moe_single_grouped_bias moe_single_grouped_weight moe_token_dispatcher_type
        moe_token_drop_policy moe_training_matches_inference moe_upcycling_granularity
        moe_use_grouped_tensor moe_use_legacy_grouped_gemm moe_use_norm_before_up_proj
        moe_use_upcycling moe_virtual_expert_load_balance moe_z_loss_coeff
        use_grouped_gemm_for_shared_expert
    """,
    "how multi-token prediction is trained": """
        freeze_base_model_for_mtp keep_mtp_in_bf16 mtp_ce_loss_weight mtp_detach_heads mtp_hsm
        mtp_hybrid_override_pattern mtp_kd_logit_temperature mtp_kd_loss_scale mtp_kl_loss_weight
        mtp_loss_early_backward mtp_loss_scaling_factor mtp_normalize_loss_by_main_tokens
        mtp_standalone mtp_use_repeated_layer
    """,
    "how latent attention or a mixer is run, or read only with a layer of other tensors": """
        attention_latent_norm_epsilon
        cache_mla_latents csa_compress_ratios csa_compress_rotary_base csa_dense_mode
        csa_window_size dsa_fwd_use_dense_attn dsa_indexer_head_dim dsa_indexer_k_norm_epsilon
        dsa_indexer_k_norm_fp32 dsa_indexer_kpool dsa_indexer_kpool_always_select_tail
        dsa_indexer_kpool_use_quantization dsa_indexer_loss_coeff dsa_indexer_mode
        dsa_indexer_n_heads dsa_indexer_qk_proj_use_quantization dsa_indexer_rope_interleaved
        dsa_indexer_rotate_activation dsa_indexer_scoring_relu dsa_indexer_skip_topk_offset
        dsa_indexer_topk dsa_indexer_topk_freq dsa_indexer_use_sparse_loss
        dsa_indexer_weights_proj_output_dtype dsa_indexer_weights_proj_use_quantization
        dsa_kernel_backend dsa_reset_indexer_on_load gdn_conv_pad_alignment
        gdn_gated_output_norm_fusion gdn_kernel_backend gdn_pre_gated_delta_rule_fusion
        gdp_cutedsl_kernel gdp_g_clamp_value gdp_num_chunk_states_to_recompute gdp_num_householder
        hybrid_attention_ratio hybrid_mlp_ratio linear_cp_layout linear_cp_mode
        mamba_inference_conv_states_dtype mamba_inference_ssm_states_dtype mamba_kernel_backend
        mamba_replay_buffer_len mamba_replay_ssm
        mamba_training_ssm_states_dtype mla_down_proj_fusion output_projection_groups
        output_projection_lora_rank rmsnorm_impl use_mamba_mem_eff_path
    """,
    "read only with muP or a wider residual stream": """
        mhc_fused_backend mhc_init_gating_factor mhc_keep_mappings_in_fp32
        mhc_learned_output_contract mhc_norm_eps_inside_sqrt mhc_num_residual_streams
        mhc_recompute_attn_cuda_graph_split mhc_recompute_layer_num mhc_sinkhorn_iterations
        mup_attn_scale_power mup_base_head_dim mup_base_hidden_size mup_embedding_mult
        mup_output_mult mup_width_mult residual_stream_recompute_num_layers use_fused_mhc
        wide_residual_learned_retention wide_residual_retention_init
        wide_residual_retention_max_forget wide_residual_streamwise_sigmoid_init_scale
    """,
    "read only by other models than GPTModel": """
        apply_residual_connection_post_layernorm
        bert_binary_head bert_load biencoder_projection_dim biencoder_shared_query_context_model
        block_data_path classes_fraction data_per_class_fraction decoder_num_layers
        dino_bottleneck_size dino_freeze_last_layer dino_head_hidden_size dino_local_crops_number
        dino_local_img_size dino_norm_last_layer dino_teacher_temp dino_warmup_teacher_temp
        dino_warmup_teacher_temp_epochs embedding_path evidence_data_path head_lr_mult ict_head_size
        ict_load img_h img_w indexer_batch_size indexer_log_interval iter_per_epoch mask_factor
        mask_type num_channels num_classes onnx_safe openai_gelu patch_dim query_in_block_prob
        retriever_report_topk_accuracies retriever_score_scaling swin_backbone_type titles_data_path
        use_one_sent_docs vision_backbone_type vision_pretraining vision_pretraining_type
    """,
    "how the weights start": """
        data_parallel_random_init embedding_init_method_std inference_rng_tracker init_method_std
        init_method_xavier_uniform init_model_with_meta_device perform_initialization seed
        te_rng_tracker use_cpu_initialization
    """,
    "generation inside Megatron": """
        bert_embedder_type coordinator_host cuda_graph_modules cuda_graph_scope
        cuda_graph_scope_deprecated decode_only_cuda_graphs disable_chunked_prefill
        disagg_kv_transport_backend enable_chunked_prefill flash_decode host
        inference_batch_times_seqlen_threshold inference_coordinator_port
        inference_cuda_graph_all_prefills inference_cuda_graph_max_tokens inference_cuda_graph_scope
        inference_disable_ep_consensus inference_disable_triton_nvls_kernels
        inference_dynamic_batching inference_dynamic_batching_allow_stale_multimodal_embeddings
        inference_dynamic_batching_async_sched_mode inference_dynamic_batching_block_size
        inference_dynamic_batching_buffer_size_gb inference_dynamic_batching_cuda_graph_max_tokens
        inference_dynamic_batching_cuda_graph_mixed_prefill_count
        inference_dynamic_batching_cuda_graph_sizing_distribution
        inference_dynamic_batching_enable_prefix_caching inference_dynamic_batching_logprobs_mode
        inference_dynamic_batching_mamba_memory_ratio inference_dynamic_batching_max_requests
        inference_dynamic_batching_max_tokens
        inference_dynamic_batching_media_cache_coordinator_policy
        inference_dynamic_batching_media_cache_routing_weight
        inference_dynamic_batching_num_cuda_graphs inference_dynamic_batching_paused_buffer_size_gb
        inference_dynamic_batching_prefix_cache_ttl_seconds
        inference_dynamic_batching_prefix_caching_coordinator_policy
        inference_dynamic_batching_prefix_caching_eviction_policy
        inference_dynamic_batching_prefix_caching_mamba_gb
        inference_dynamic_batching_prefix_caching_routing_alpha
        inference_dynamic_batching_sampling_backend
        inference_dynamic_batching_track_generated_token_events
        inference_dynamic_batching_track_paused_request_events
        inference_dynamic_batching_unified_memory_level
        inference_dynamic_batching_vision_embedding_cache_max_bytes
        inference_flashinfer_mxfp8_token_capacity inference_fuse_tp_communication inference_gc_mode
        inference_grouped_gemm_backend inference_logging_step_interval inference_max_batch_size
        inference_max_requests inference_max_seq_length inference_moe_disable_fused_quant_kernels
        inference_moe_nvfp4_recipe inference_moe_router_backend inference_moe_token_dispatcher_type
        inference_shards inference_shortcut_moe_overlap inference_text_gen_server_logging
        inference_use_synchronous_zmq_collectives inference_wandb_logging kv_cache_management_mode
        max_tokens_to_oom mlp_chunks_for_prefill nccl_all_reduce_for_prefill num_speculative_tokens
        offset_sampling_seed_by_dp_rank output_bert_embeddings static_kv_memory_pointers
        use_legacy_static_engine
    """,
    "logs, checks and restarts": """
        adlr_autoresume adlr_autoresume_interval app_tag_run_name app_tag_run_version
        barrier_with_L1_time calc_ft_timeouts check_for_large_grads check_for_nan_in_loss_and_grad
        check_for_spiky_loss check_optimizer_step_success
        check_weight_hash_across_dp_replicas_interval config_logger_dir disable_straggler_on_startup
        dump_param_to_param_group_map enable_ft_package enable_one_logger error_injection_rate
        error_injection_type exit_duration_in_mins exit_interval exit_signal exit_signal_handler
        exit_signal_handler_for_dataloader exit_signal_handler_for_training
        fault_injector_delay_start_iteration fault_injector_fault_delay
        fault_injector_fault_probabilities fault_injector_fault_types fault_injector_mtti_seconds
        fault_injector_num_ranks fault_injector_offset_seconds fault_injector_ranks
        fault_injector_seed ft_num_warmup_iters gpu_sniff_test_interval inprocess_active_world_size
        inprocess_barrier_timeout inprocess_completion_timeout inprocess_empty_cuda_cache
        inprocess_granularity inprocess_hard_timeout inprocess_heartbeat_interval
        inprocess_heartbeat_timeout inprocess_last_call_wait inprocess_max_iterations
        inprocess_monitor_process_interval inprocess_monitor_thread_interval
        inprocess_progress_watchdog_interval inprocess_restart inprocess_soft_timeout
        inprocess_termination_grace_time log_device_memory_used log_energy log_interval
        log_loss_scale_to_tensorboard log_max_attention_logit log_memory_interval
        log_memory_to_tensorboard log_params_norm log_progress log_straggler log_throughput
        log_timers_to_tensorboard log_validation_ppl_to_tensorboard log_world_size_to_tensorboard
        logging_level memory_snapshot_path nvtx_ranges one_logger_async one_logger_project
        one_logger_run_name otel_enabled otel_service_name otel_span_groups profile profile_ranks
        profile_step_end profile_step_start pytorch_profiler_collect_callstack
        pytorch_profiler_collect_chakra pytorch_profiler_collect_shapes record_memory_history
        record_shapes rerun_mode result_rejected_tracker_filename run_workload_inspector_server
        spiky_loss_factor straggler_ctrlr_port straggler_minmax_count tensor_metrics tensorboard_dir
        tensorboard_log_interval tensorboard_queue_size test_mode timing_log_level timing_log_option
        use_pytorch_profiler wandb_entity wandb_exp_name wandb_project wandb_run_id wandb_save_dir
    """,
    "the precision of training": """
        accumulate_allreduce_grads_in_fp32 apply_query_key_layer_scaling attention_softmax_in_fp32
        bf16 cross_entropy_mxfp8_grad disable_bf16_reduced_precision_matmul first_last_layers_bf16
        fp16 fp16_lm_cross_entropy fp32_residual_connection fp4 fp4_param fp4_param_gather
        fp4_quantizer_factory fp4_recipe fp8 fp8_amax_compute_algo fp8_amax_history_len fp8_interval
        fp8_margin fp8_output_proj fp8_param_gather fp8_quantizer_factory fp8_recipe fp8_wgrad
        grad_reduce_in_bf16 hysteresis initial_loss_scale kitchen_attention_backend logit_dtype
        loss_scale loss_scale_window min_loss_scale num_layers_at_end_in_bf16
        num_layers_at_start_in_bf16 reuse_grad_buf_for_mxfp8_param_ag te_precision_config_file
        use_kitchen_attention
    """,
    "how the weights are saved and loaded": """
        async_ckpt_cpu_priority async_ckpt_io_priority async_ckpt_use_cpu_shm async_save
        async_strategy async_write_results_mp_mode auto_detect_ckpt_format
        ckpt_assume_constant_structure ckpt_convert_format ckpt_convert_save
        ckpt_convert_update_legacy_dist_opt_format ckpt_drop_redundant_extra_state ckpt_format
        ckpt_fully_parallel_load ckpt_fully_parallel_load_exchange_algo
        ckpt_fully_parallel_load_per_rank_objects ckpt_fully_parallel_load_process_group
        ckpt_fully_parallel_save ckpt_fully_parallel_save_deprecated
        ckpt_fully_parallel_save_process_group ckpt_load_validate_sharding_integrity
        ckpt_pg_tensors_cache_create ckpt_pg_tensors_cache_path ckpt_step disable_msc_deprecated
        dist_ckpt_format_deprecated dist_ckpt_optim_fully_reshardable dist_ckpt_save_pre_mcore_014
        dist_ckpt_strictness dist_ckpt_workers distrib_optim_fully_reshardable_mem_efficient
        enable_msc exit_on_missing_checkpoint finetune load load_main_params_from_ckpt
        no_dist_ckpt_optim_fully_reshardable no_load_optim no_load_rng no_save_optim no_save_rng
        non_persistent_ckpt_type non_persistent_global_ckpt_dir non_persistent_local_ckpt_algo
        non_persistent_local_ckpt_dir non_persistent_save_interval override_ckpt_iteration
        pretrained_checkpoint replication replication_factor replication_jump save
        save_activations_interval save_dgrads_interval save_interval save_params_interval
        save_retain_interval save_tokenizer_assets save_tokens_per_expert_interval
        save_wgrads_interval stream_ckpt_dequant strict_fsdp_dtensor_load use_checkpoint_args
        use_dist_ckpt_deprecated use_mp_args_from_checkpoint_args use_persistent_ckpt_worker
        use_tokenizer_model_from_checkpoint_args verify_integrity
    """,
    "the data and its tokenizer": """
        allow_ambiguous_pad_tokens chat_template create_attention_mask_in_dataloader data_args_path
        data_cache_path data_path data_sharding dataloader_defer_npy_index_mmap
        dataloader_fast_cache_load dataloader_inter_document_masking dataloader_type
        decoder_seq_length encoder_seq_length eod_mask_loss fim_data fim_eod_token fim_fragment_rate
        fim_middle_token fim_no_prefix fim_pad_token fim_prefix_token fim_rate fim_split_sample
        fim_spm_rate fim_suffix_token legacy_tokenizer mask_prob max_seq_length_per_sample
        merge_file metadata_path mid_level_dataset_surplus mmap_bin_files mock_data
        null_tokenizer_eod_id null_tokenizer_pad_id num_dataset_builder_threads num_workers
        object_storage_cache_path per_dataset_sequences_path per_split_data_args_path
        persistent_workers phase_transition_iterations pin_memory reset_attention_mask
        reset_position_ids sample_rate seq_length sft sft_loss_log_mode sft_mock_dataset_config_json
        sft_tokenizer_prompt_format short_seq_prob special_tokens split test_data_path
        tiktoken_num_special_tokens tiktoken_pattern tiktoken_special_tokens
        tokenizer_hf_include_special_tokens tokenizer_hf_no_include_special_tokens
        tokenizer_hf_no_use_fast tokenizer_hf_use_fast tokenizer_metadata tokenizer_model
        tokenizer_sentencepiece_ignore_extra_whitespaces tokenizer_sentencepiece_legacy
        tokenizer_special_tokens tokenizer_type train_data_path trust_remote_code use_gigatoken
        use_varlen_dataset valid_data_path varlen_mock_dataset_config_json varlen_sbhd_validation
        vocab_file
    """,
    "the loss, the optimizer and the schedule": """
        adam_beta1 adam_beta2 adam_eps apply_wd_to_qk_layernorm attention_dropout batch_size
        calculate_per_token_loss clip_grad decoupled_lr decoupled_min_lr
        decrease_batch_size_if_needed embedding_min_norm end_weight_decay eval_empty_cuda_cache
        eval_global_batch_size eval_interval eval_iters eval_micro_batch_size exp_avg_dtype
        exp_avg_sq_dtype freeze_all_layers full_validation global_batch_size grpo_clamp_eps_lower
        grpo_clamp_eps_upper grpo_entropy_term_weight grpo_filter_groups_with_same_reward
        grpo_group_size grpo_iterations grpo_kl_beta grpo_prompts_per_step hidden_dropout
        iterations_to_skip langrl_env_config langrl_external_server
        langrl_inference_server_conversation_template langrl_inference_server_type lion_beta1
        lion_beta2 log_num_zeros_in_grad logits_load_decode_threads logits_load_dir
        logits_load_directory logits_load_ignore_errors logits_load_ignore_hash
        logits_load_kd_loss_alpha logits_load_loss_alpha logits_load_msc_prefetch_depth
        logits_load_prefetch_factor logits_save_dir logits_save_directory logits_save_dtype
        logits_save_min_k logits_save_top_k logits_save_top_p logits_save_top_p_min_k lr
        lr_decay_iters lr_decay_samples lr_decay_style lr_warmup_fraction lr_warmup_init
        lr_warmup_iters lr_warmup_samples lr_wsd_decay_iters lr_wsd_decay_samples lr_wsd_decay_style
        main_grads_dtype main_params_dtype max_steps micro_batch_size min_lr
        multiple_validation_sets muon_coefficient_type muon_concurrent_groups
        muon_extra_scale_factor muon_fp32_matmul_prec muon_momentum muon_nesterov muon_ns_batch_size
        muon_num_ns_steps muon_scalar_optimizer muon_scale_mode muon_split_mla_qkv muon_split_qkv
        muon_split_qkv_per_head muon_tp_mode muon_use_nesterov muon_use_syrk
        no_weight_decay_cond_type optimizer override_opt_param_scheduler perform_rl_step qk_clip
        qk_clip_alpha qk_clip_threshold rampup_batch_size refit_execution_batch_bytes refit_method
        rl_consumption_granularity rl_default_temperature rl_default_top_k rl_default_top_p
        rl_durable_rollout_bank rl_generation_lag rl_importance_sampling_truncation_coef
        rl_inference_expert_model_parallel_size rl_inference_expert_tensor_model_parallel_size
        rl_inference_logprobs_is_correction rl_inference_model_unified_memory_level
        rl_inference_parsers rl_inference_pipeline_model_parallel_size
        rl_inference_tensor_model_parallel_size rl_kv_cache_management_mode rl_max_inflight_requests
        rl_offload_inference_model_weights rl_offload_inference_model_weights_when_idle
        rl_offload_kv_cache_during_training rl_offload_optimizer_during_inference
        rl_parallel_generation_tasks rl_partial_rollouts rl_persist_cuda_graphs rl_profile
        rl_profile_dir rl_prompts_per_eval rl_remove_kv_cache_during_training rl_reset_cuda_graphs
        rl_rollout_bank_dir rl_rollout_bank_max_bytes rl_rollout_only rl_sequence_packing_algo
        rl_sequence_packing_max_sequences_per_bin rl_skip_bos_token rl_submission_granularity
        rl_training_cuda_graphs rl_use_sequence_packing rl_verify_model_weights_swap
        rmsnorm_weight_decay_mult sgd_momentum skip_train start_eval_at_iter start_weight_decay
        step_batch_size_schedule step_lr_rescale_schedule step_lr_rescale_warmup_samples
        train_full_dataset train_iters train_samples use_checkpoint_opt_param_scheduler
        use_precision_aware_optimizer validation_set_names warmup weight_decay
        weight_decay_incr_style
    """,
    "how the work is spread over ranks": """
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split align_grad_reduce
        align_param_gather async_tensor_model_parallel_allreduce attention_cp_layout
        context_parallel_size cp_comm_type create_all_gather_group
        create_separate_param_all_gather_groups data_parallel_sharding_strategy
        ddp_average_in_collective ddp_bucket_size ddp_num_buckets
        ddp_pad_buckets_for_high_nccl_busbw ddp_param_name_patterns_for_fp32_local_accumulation
        ddp_reduce_scatter_with_fp32_accumulation decoder_first_pipeline_num_layers
        decoder_last_pipeline_num_layers defer_embedding_wgrad_compute delay_wgrad_compute
        disable_jit_fuser disable_symmetric_registration distributed_backend
        distributed_timeout_minutes distributed_timeout_seconds_after_init dynamic_context_parallel
        enable_full_sharding_in_hsdp enable_gloo_process_groups ep_overlap_early_attn_memory_release
        expert_data_parallel_sharding_strategy expert_model_parallel_size
        expert_num_distributed_optimizer_instances expert_outer_dp_sharding_strategy
        expert_tensor_parallel_num_weight_shards expert_tensor_parallel_size
        external_gpu_device_mapping fake_process_group flight_recorder_dump_on_timeout
        flight_recorder_dump_path flight_recorder_extra_dump_on_exec
        flight_recorder_include_only_active flight_recorder_include_stack_trace
        flight_recorder_trace_buffer_size fsdp_db_use_persist_buf_on_alloc_fail fsdp_double_buffer
        fsdp_manual_registration gradient_reduce_div_fusion gtp_expert_remat_nccl_ub
        gtp_remat_nccl_ub gtp_remat_opt_in_modules gtp_remat_reduce_scatter_with_fp32_accumulation
        hfsdp_param_gather_overlap hierarchical_context_parallel_sizes high_priority_a2a_comm_stream
        high_priority_stream_groups hybrid_context_parallel keep_fp8_transpose_cache
        layer_wise_param_layout lazy_mpu_init local_rank max_seqlen_per_dp_cp_rank
        megatron_fsdp_enable_fine_grained_param_gather megatron_fsdp_grad_comm_dtype
        megatron_fsdp_main_grads_dtype megatron_fsdp_main_params_dtype
        megatron_fsdp_max_pool_double_buffer megatron_fsdp_padded_shards megatron_fsdp_version
        microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size model_parallel_size
        nccl_communicator_config_path nccl_ub num_distributed_optimizer_instances
        num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
        outer_dp_sharding_strategy overlap_cpu_optimizer_d2h_h2d
        overlap_dispatch_backward_with_experts_wgrad overlap_grad_reduce
        overlap_moe_expert_parallel_comm overlap_outer_communication overlap_p2p_comm
        overlap_p2p_comm_warmup_flush overlap_param_gather overlap_param_gather_with_optimizer_step
        pad_packed_seq_alignment pipeline_model_parallel_comm_backend pipeline_model_parallel_layout
        pipeline_model_parallel_size scatter_gather_tensors_in_pipeline sequence_packing_scheduler
        sequence_parallel sharp_enabled_group skip_sync_grad_norm_across_mp
        suggested_communication_unit_size symmetric_ar_type tensor_model_parallel_size
        tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards
        torch_fsdp2_reshard_after_forward tp_comm_bootstrap_backend tp_comm_bulk_dgrad
        tp_comm_bulk_wgrad tp_comm_overlap tp_comm_overlap_ag tp_comm_overlap_cfg tp_comm_overlap_rs
        tp_comm_overlap_rs_dgrad tp_comm_split_ag tp_comm_split_rs train_sync_interval
        unaligned_linear use_distributed_optimizer use_gloo_process_groups
        use_layer_wise_param_layout use_megatron_fsdp use_ring_exchange_p2p use_sharp
        use_torch_fsdp2 use_tp_pp_dp_mapping wgrad_deferral_limit
    """,
    "kernels and memory": """
        activation_offload_fraction apply_rope_fusion attention_backend batch_invariant_backend
        batch_invariant_collective batch_invariant_mode batch_invariant_peer_tp_size
        bias_dropout_fusion bias_gelu_fusion bias_swiglu_fusion checkpoint_activations
        clone_scatter_output_in_embedding cpu_offloading_num_layers
        cpu_offloading_retain_pinned_cpu_buffers cross_entropy_fusion_impl cross_entropy_loss_fusion
        cuda_graph_impl cuda_graph_pair_hybrid_layers cuda_graph_thd_max_packed_sequences
        cuda_graph_warmup_steps delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks
        deprecated_use_mcore_models deterministic_mode distribute_saved_activations
        empty_unused_memory_level enable_cuda_graph enable_experimental external_cuda_graph
        fine_grained_activation_offloading fine_grained_offloading_buffer_size_gib
        fine_grained_offloading_max_inflight_offloads flash_attention_version fused_residual_rmsnorm
        gradient_accumulation_fusion manual_gc manual_gc_eval manual_gc_interval
        masked_softmax_fusion min_offloaded_tensor_size mlp_chunks_for_training
        no_persist_layer_norm offload_modules optimizer_cpu_offload optimizer_cuda_graph
        optimizer_offload_fraction pin_cpu_grads pin_cpu_params recompute_activations
        recompute_granularity recompute_method recompute_modules recompute_num_layers
        transformer_impl triton_autotune_block_sizes triton_autotune_chaos
        triton_autotune_config_invariant triton_autotune_enumerate_autotuners triton_autotune_mode
        triton_autotune_modules triton_autotune_on_miss triton_autotune_record_path
        triton_autotune_table_path triton_autotune_verify_every triton_autotune_verify_strict
        use_flash_attn use_fused_rmsnorm use_fused_rotary_pos_emb use_fused_swiglu
        use_fused_weighted_squared_relu use_te_activation_func use_torch_optimizer_for_cpu_offload
        use_transformer_engine_op_fuser
    """,
}
