"""Every field of Megatron's config that `refusals.REFUSED` does not name, and its class."""

#: The fields to which the running test has given another value than their default.
set_on_uneven_shards = set()

#: `ci/check_cells` fails unless each of these was in `set_on_uneven_shards` when a test passed.
TESTED = """
    activation_func add_bias_linear add_qkv_bias apply_query_key_layer_scaling
    apply_residual_connection_post_layernorm apply_rope_fusion attention_dropout
    attention_output_gate attn_logit_softcapping batch_p2p_comm bf16 bias_activation_fusion
    bias_dropout_fusion calculate_per_token_loss context_parallel_size cpu_offloading
    cpu_offloading_num_layers cross_entropy_fusion_impl cross_entropy_loss_fusion cuda_graph_impl
    cuda_graph_modules cuda_graph_scope deallocate_pipeline_outputs defer_embedding_wgrad_compute
    delay_wgrad_compute deterministic_mode dsa_indexer_head_dim dsa_indexer_loss_coeff
    dsa_indexer_n_heads dsa_indexer_topk dsa_indexer_topk_freq dsa_indexer_use_sparse_loss
    experimental_attention_variant expert_model_parallel_size expert_tensor_parallel_size
    ffn_hidden_size finalize_model_grads_func fine_grained_activation_offloading fp16
    fp32_residual_connection fp8 fp8_dot_product_attention fp8_multi_head_attention fp8_param
    fp8_recipe gated_linear_unit gradient_accumulation_fusion hetereogenous_dist_checkpoint
    hidden_dropout hidden_size init_method_std kv_channels kv_lora_rank
    layernorm_zero_centered_gamma linear_attention_freq linear_key_head_dim linear_num_key_heads
    linear_num_value_heads linear_value_head_dim log_max_attention_logit mamba_head_dim
    mamba_num_groups mamba_num_heads mamba_state_dim masked_softmax_fusion min_offloaded_tensor_size
    moe_apply_probs_on_input moe_aux_loss_coeff moe_enable_routing_replay moe_expert_capacity_factor
    moe_ffn_hidden_size moe_grouped_gemm moe_latent_size moe_layer_freq
    moe_pad_expert_input_to_capacity moe_router_aux_loss_fusion moe_router_bias_update_rate
    moe_router_dtype moe_router_enable_expert_bias moe_router_fusion moe_router_group_topk
    moe_router_load_balancing_type moe_router_num_groups moe_router_padding_for_quantization
    moe_router_pre_softmax moe_router_score_function moe_router_topk moe_router_topk_scaling_factor
    moe_shared_expert_gate moe_shared_expert_intermediate_size moe_shared_expert_overlap
    moe_token_dispatcher_type moe_token_drop_policy moe_use_norm_before_up_proj moe_z_loss_coeff
    mrope_section mtp_detach_heads mtp_loss_scaling_factor mtp_num_layers mtp_use_repeated_layer
    multi_latent_attention mup_base_head_dim mup_base_hidden_size mup_embedding_mult mup_output_mult
    no_rope_freq normalization num_attention_heads num_layers num_moe_experts num_query_groups
    offload_modules original_max_position_embeddings overlap_dispatch_backward_with_experts_wgrad
    overlap_moe_expert_parallel_comm overlap_p2p_comm params_dtype perform_initialization
    persist_layer_norm pipeline_dtype pipeline_model_parallel_size q_lora_rank qk_clip qk_clip_alpha
    qk_clip_threshold qk_head_dim qk_l2_norm qk_layernorm qk_pos_emb_head_dim recompute_granularity
    recompute_method recompute_modules recompute_num_layers rope_type rotary_interleaved
    sequence_parallel softmax_scale softmax_type tensor_model_parallel_size transformer_impl
    use_cpu_initialization use_mup v_head_dim variable_seq_lengths
    virtual_pipeline_model_parallel_size wgrad_deferral_limit window_attn_skip_freq window_size
"""

#: By the reason why the split does not matter to them.
UNAFFECTED = {
    "which stage has which layers, and how stages talk": """
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split batch_p2p_sync
        microbatch_group_size_per_vp_stage num_layers_in_first_pipeline_stage
        num_layers_in_last_pipeline_stage num_microbatches_with_partial_activation_checkpoints
        overlap_p2p_comm_warmup_flush pipeline_model_parallel_comm_backend
        pipeline_model_parallel_layout use_ring_exchange_p2p
    """,
    "inside the indexer of sparse attention, which each rank runs whole": """
        dsa_indexer_k_norm_epsilon dsa_indexer_k_norm_fp32 dsa_indexer_kpool
        dsa_indexer_kpool_always_select_tail dsa_indexer_kpool_use_quantization
        dsa_indexer_qk_proj_use_quantization dsa_indexer_rope_interleaved
        dsa_indexer_rotate_activation dsa_indexer_scoring_relu dsa_indexer_skip_topk_offset
        dsa_indexer_weights_proj_output_dtype dsa_indexer_weights_proj_use_quantization
        experimental_attention_variant_loss_scale_func
    """,
    "a call-back, a log or a timer": """
        barrier_with_L1_time config_logger_dir grad_scale_func grad_sync_func moe_grad_scale_func
        moe_per_layer_logging mtp_grad_scale_func no_sync_func param_sync_func timers
    """,
    "TE's way of doing context parallelism; ours is always the all-gather": """
        cp_comm_type hierarchical_context_parallel_sizes
    """,
    "applied to each feature, head or token by itself": """
        activation_func_clamp_value activation_func_fp8_input_store activation_func_tanh_clamp_scale
        activation_func_tanh_clamp_scale_linear attention_latent_norm_epsilon beta_fast beta_slow
        glu_linear_offset layernorm_epsilon moe_router_topk_limited_devices mscale mscale_all_dim
        linear_conv_kernel_dim rotary_base rotary_percent rotary_scaling_factor
        use_fused_weighted_squared_relu
    """,
    "random in each token or weight, as in stock": """
        embedding_init_method embedding_init_method_std inference_rng_tracker
        inference_sampling_seed init_method moe_input_jitter_eps moe_router_force_biased
        moe_router_force_load_balancing output_layer_init_method use_te_rng_tracker
    """,
    "the choice or precision of a kernel inside one rank": """
        attention_backend attention_softmax_in_fp32 autocast_dtype clone_scatter_output_in_embedding
        disable_bf16_reduced_precision_matmul disable_parameter_transpose_cache enable_autocast
        flash_attention_version gdn_kernel_backend mamba_kernel_backend
        mamba_training_ssm_states_dtype memory_efficient_layer_norm moe_deepep_num_sms
        moe_flex_dispatcher_num_sms moe_permute_fusion rmsnorm_impl use_mamba_mem_eff_path
    """,
    "which layers a hybrid has, where the model's own pattern does not say": """
        is_hybrid_model mtp_hybrid_override_pattern
    """,
    "which layers use FP8, and how its scales follow from values that all ranks share": """
        first_last_layers_bf16 fp8_amax_compute_algo fp8_amax_history_len fp8_interval fp8_margin
        fp8_wgrad keep_mtp_in_bf16 mla_proj_use_quantization num_layers_at_end_in_bf16
        num_layers_at_start_in_bf16 tp_only_amax_red
    """,
    "the weight of a loss that all TP ranks have whole": """
        mtp_ce_loss_weight mtp_normalize_loss_by_main_tokens
    """,
    "an old name of a tested option, or without effect": """
        async_tensor_model_parallel_allreduce external_cuda_graph moe_enable_deepep
        moe_layer_recompute moe_router_padding_for_fp8 moe_use_legacy_grouped_gemm
    """,
    "a factor of muP, from sizes that all ranks share": """
        mup_attn_scale_power mup_width_mult
    """,
    "which optimizer a parameter gets that all ranks have whole": """
        moe_router_skip_muon
    """,
    "when the combined schedule frees memory, and its stream's priority": """
        ep_overlap_early_attn_memory_release high_priority_a2a_comm_stream
    """,
    "how much is offloaded, and through which buffers": """
        _cpu_offloading_context activation_offload_fraction cpu_offloading_activations
        cpu_offloading_double_buffering cpu_offloading_retain_pinned_cpu_buffers
        cpu_offloading_weights delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks
        fine_grained_offloading_buffer_size_gib fine_grained_offloading_max_inflight_offloads
    """,
    "when CUDA graphs are captured, and what they keep": """
        cuda_graph_retain_backward_graph cuda_graph_warmup_steps
    """,
    "how the data loader pads": """
        max_seq_length_per_sample pad_packed_seq_alignment
    """,
}

#: Read only with a refused feature, by its key in `refusals.REFUSED`.
REFUSED_WITH = {
    "context_variants": """
        linear_cp_mode
        max_seqlen_per_dp_cp_rank min_dynamic_context_parallel_size
    """,
    "moe_variants": """
        hash_moe_vocab_size moe_shortcut_disable_mtp moe_shortcut_parallel moe_shortcut_post_norm
    """,
    "moe_kernels": """
        moe_megakernel_backend_config moe_paged_stash_buffer_size_factor_cpu
        moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_size
    """,
    "moe_flex": """
        moe_combine_bwd_dtype moe_dispatch_fwd_dtype moe_flex_dispatcher_backend
        moe_hybridep_num_blocks_permute
        moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms moe_hybridep_num_sms_preprocessing
        moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_routing_map_mode
        moe_ncclep_static_shape moe_ncclep_zero_copy moe_permute_fusion_into_hybridep
    """,
    "moe_balancing": """
        moe_router_qb_num_bins moe_router_quantile_balancing_ema
        moe_router_quantile_balancing_estimation_scope
    """,
    "mtp_variants": """
        mtp_kd_logit_temperature mtp_kd_loss_scale
    """,
    "simplified_indexer": """
        dsa_fwd_use_dense_attn dsa_reset_indexer_on_load
    """,
    "attention_variants": """
        csa_compress_ratios csa_compress_rotary_base csa_dense_mode csa_window_size
        cuda_graph_pair_hybrid_layers
        gdn_conv_pad_alignment gdp_cutedsl_kernel gdp_g_clamp_value
        gdp_num_chunk_states_to_recompute gdp_num_householder
        output_projection_groups output_projection_lora_rank
    """,
    "residual_variants": """
        mhc_fused_backend mhc_init_gating_factor mhc_keep_mappings_in_fp32
        mhc_learned_output_contract mhc_norm_eps_inside_sqrt mhc_num_residual_streams
        mhc_recompute_attn_cuda_graph_split mhc_recompute_layer_num mhc_sinkhorn_iterations
        residual_stream_recompute_num_layers use_fused_mhc
    """,
    "cuda_graphs": """
        cuda_graph_use_single_mempool enable_cuda_graph inference_cuda_graph_scope
        moe_pad_experts_for_cuda_graph_inference
    """,
    "packing_scheduler": """
        cuda_graph_thd_max_packed_sequences
    """,
    "quantisation": """
        fp4_param fp4_quantizer_factory fp4_recipe fp4_recipe_attrs kitchen_attention_backend
        use_kitchen_attention
    """,
    "fp8_recipe": """
        fp8_quantizer_factory fp8_recipe_attrs
    """,
    "te_overlap": """
        tp_comm_atomic_ag tp_comm_atomic_rs tp_comm_bootstrap_backend tp_comm_bulk_dgrad
        tp_comm_bulk_wgrad tp_comm_overlap_ag tp_comm_overlap_disable_fc1
        tp_comm_overlap_disable_qkv tp_comm_overlap_rs tp_comm_overlap_rs_dgrad tp_comm_split_ag
        tp_comm_split_rs
    """,
    "gtp": """
        expert_tensor_parallel_num_weight_shards gtp_expert_remat_nccl_ub gtp_remat_nccl_ub
        gtp_remat_opt_in_modules tensor_parallel_num_sequence_shards
        tensor_parallel_num_weight_shards
    """,
    "batch_invariant": """
        batch_invariant_backend batch_invariant_collective batch_invariant_peer_tp_size
        moe_ep_invariant_combine
    """,
    "inference_kernels": """
        inference_disable_triton_nvls_kernels inference_flashinfer_mxfp8_token_capacity
        inference_fuse_tp_communication inference_grouped_gemm_backend
        inference_moe_disable_fused_quant_kernels inference_moe_nvfp4_recipe
        inference_moe_router_backend inference_moe_token_dispatcher_type nccl_all_reduce_for_prefill
    """,
}
