"""Which op gets which treatment. Plain data.

A bare name stands for all its spellings: `torch.x`, `Tensor.x`, `nn.functional.x` and the C
function behind them. Functions that torch writes in Python are covered through the ops they
call: `F.softmin` through `softmax`, `F.interpolate` through `upsample_*`. A dotted
name is one attribute below `torch`. Names that the installed torch lacks are passed over.
"""

from amp.torch_internals.casting import (
    ANTIALIAS_OPS,
    CONVOLUTION_OP,
    DISTRIBUTION_OPS,
    FAKE_QUANTIZATION_OPS,
    FLASH_ATTENTION_OP,
    GROUPED_PRODUCT_OP,
    INTERPOLATE_OPS,
    LU_OP,
    WEIGHT_NORM_OP,
)


def _names(text: str, prefix: str = "") -> tuple[str, ...]:
    return tuple(prefix + name for name in text.split())


CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
GENERAL_CONVOLUTIONS = (
    CONVOLUTION_OP,
    *_names("convolution cudnn_convolution cudnn_convolution_transpose"),
)
RECURRENT_LAYERS = _names("lstm gru rnn_tanh rnn_relu")
RECURRENT_CELLS = _names("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
PRODUCTS = _names("""
    matmul __matmul__ mm bmm mv addmm addmv addr addbmm baddbmm einsum tensordot inner
    chain_matmul linalg.matmul linalg.multi_dot
""")
LOSSES = _names("""
    binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss nll_loss_nd poisson_nll_loss
    nll_loss nll_loss2d smooth_l1_loss soft_margin_loss triplet_margin_loss
    nn.functional.triplet_margin_with_distance_loss
    nn.functional.gaussian_nll_loss nn.functional.multilabel_soft_margin_loss
""")
NORMS = _names("layer_norm native_layer_norm group_norm native_group_norm rms_norm")
SAMPLERS = _names("grid_sampler grid_sampler_2d grid_sampler_3d")
BLENDS = _names("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
# Written in Python, with a power in between that can pass fp16's range when the result does not.
POWER_MEANS = _names(
    "normalize local_response_norm lp_pool1d lp_pool2d lp_pool3d", "nn.functional."
)

# ---- O1: the cast lists ----

HALF = (
    *CONVOLUTIONS,
    *GENERAL_CONVOLUTIONS,
    *PRODUCTS,
    *RECURRENT_LAYERS,
    *RECURRENT_CELLS,
    *_names("linear conv_tbc prelu scaled_dot_product_attention"),
    FLASH_ATTENTION_OP,
    GROUPED_PRODUCT_OP,
)

# Where the left factor is. If its last size is 1, the product is an outer one, and is not cast.
LEFT_FACTORS = {
    **dict.fromkeys(_names("matmul __matmul__ linalg.matmul mm bmm mv inner linear"), (0, "input")),
    "addmm": (1, "mat1"),
    "addmv": (1, "mat"),
    "baddbmm": (1, "batch1"),
}

# These take `dtype=`, which spares an fp32 copy of the input.
# Not cumsum: its gradient would then be summed in half.
FP32_BY_ARGUMENT = _names("softmax log_softmax sum nansum prod")

FP32_POINTWISE = _names("""
    acos asin cosh erfinv exp exp2 expm1 log log10 log1p log2 pow reciprocal rsqrt sinh tan
""")

FP32 = (
    *FP32_BY_ARGUMENT,
    *FP32_POINTWISE,
    *LOSSES,
    *NORMS,
    *SAMPLERS,
    *BLENDS,
    *POWER_MEANS,
    *_names("""
        Tensor.__pow__ softplus cumsum cumprod logsumexp logcumsumexp std var std_mean var_mean
        norm frobenius_norm dist renorm cosine_similarity pairwise_distance
        linalg.norm linalg.vector_norm special.softmax special.log_softmax special.logsumexp
        square arccos arcsin special.erfinv special.exp2 special.expm1 special.log1p
        nn.functional.gumbel_softmax upsample_nearest1d upsample_nearest2d upsample_nearest3d
    """),
    *INTERPOLATE_OPS,
)

# torch's own autocast kernels stay in place for these: they cast more quickly, and they catch
# `from ... import linear`. The flag is on in backward too, so no op may be here that a gradient's
# formula calls.
NATIVE_AUTOCAST = (*CONVOLUTIONS, "linear", "scaled_dot_product_attention")

# ---- "auto": the ops that run in fp32 on half operands ----

# The norm layers are not here: they work in fp32 inside, and their results are small.
_FRAGILE = tuple(name for name in FP32 if name not in NORMS)

# With the other sums, whose results can pass fp16's range.
FRAGILE_IN_FP16 = (
    *_FRAGILE,
    *_names("""
        trace dot vdot linalg.vecdot trapezoid trapz cumulative_trapezoid sum_to_size col2im
        index_add index_reduce scatter_add scatter_reduce segment_reduce cov
    """),
)

# bf16 has fp32's range. It lacks the digits for sums, probabilities and coordinates.
FRAGILE_IN_BF16 = tuple(
    name
    for name in _FRAGILE
    if name not in _names("pow Tensor.__pow__ square reciprocal rsqrt")
    and not name.lstrip("_").startswith("upsample_nearest")
)

# A model that takes its dtype from a weight rounds its positions before these see them.
ANGLES = _names("sin cos")

# ---- O1 to O3 and "auto": repairs ----

# No half kernel on some device, or no useful result in half.
ALWAYS_FP32 = (
    LU_OP,
    *DISTRIBUTION_OPS,
    *FAKE_QUANTIZATION_OPS,
    # In fp16, the mean over more than 65504 targets divides by inf, and its gradient is zero.
    *LOSSES,
    # The gradient is the exponential of the input less the result, which must not be rounded.
    *_names("logsumexp special.logsumexp"),
    *_names("""
        affine_grid_generator multinomial
        quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic
        binary_cross_entropy ctc_loss multi_margin_loss multilabel_margin_loss
        cdist pdist cosine_similarity logcumsumexp quantile nanquantile histc histogram histogramdd
        binomial stft polar complex view_as_complex angle igamma igammac lu_unpack
        cholesky cholesky_inverse cholesky_solve det logdet slogdet inverse pinverse geqrf orgqr
        ormqr qr svd lu_solve triangular_solve matrix_exp matrix_power nuclear_norm
        spmm hspmm smm sspaddmm sparse.mm sparse.addmm sparse.sampled_addmm
    """),
    *_names(
        """
        cholesky cholesky_ex cond det eig eigh eigvals eigvalsh householder_product inv inv_ex
        ldl_factor ldl_factor_ex ldl_solve lstsq lu lu_factor lu_factor_ex lu_solve matrix_exp
        matrix_norm matrix_power matrix_rank pinv qr slogdet solve solve_ex solve_triangular svd
        svdvals tensorinv tensorsolve vander
        """,
        "linalg.",
    ),
    *_names(
        """
        fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn irfft irfft2 irfftn
        hfft hfft2 hfftn ihfft ihfft2 ihfftn
        """,
        "fft.",
    ),
    *_names(
        """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 erfcx i1 i1e log_ndtr ndtri zeta
        gammainc gammaincc
        modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
        chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v
        chebyshev_polynomial_w shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u
        shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w hermite_polynomial_h
        hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p
        """,
        "special.",
    ),
)

# The same, for ops that write to their first operand.
IN_PLACE_FP32 = _names("igamma_ igammac_")

# On every device these compute in fp32 and round the result. torch makes their sums, or what
# comes on the way, in half.
FP32_INSIDE = _names("""
    index_add index_add_ index_reduce index_reduce_ index_put index_put_ put put_ segment_reduce
    scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ col2im
    cumsum cumsum_ cumprod cumprod_ addbmm addbmm_ cov corrcoef sinc special.sinc
    nn.functional.gumbel_softmax
""")

# The same in fp16, where a count, or a power in the op or in its gradient, passes the range.
FP32_INSIDE_FP16 = (
    *POWER_MEANS,
    *_names("""
        norm linalg.norm linalg.vector_norm dist pairwise_distance renorm nanmean
        acosh arccosh asinh arcsinh atan arctan atan2 arctan2
    """),
)

# Ops whose gradient adds up all the reads of an element, and the argument that says which it reads.
REPEATED_READS = {
    **dict.fromkeys(("index_select", "gather"), (2, "index")),
    **dict.fromkeys((*BLENDS, *SAMPLERS), (0, "input")),
    "take": (1, "index"),
    "take_along_dim": (1, "indices"),
    "repeat_interleave": (1, "repeats"),
    "pad": (1, "pad"),
}

# An op of the last three lists needs no repair if this argument is None or one of these values.
_PLAIN_ORDERS = (1, 2, float("inf"))
HARMLESS_OPTIONS = {
    **dict.fromkeys(_names("index_put index_put_ put put_"), ((3, "accumulate"), (False,))),
    **dict.fromkeys(("scatter", "scatter_"), ((4, "reduce"), ())),
    **dict.fromkeys(("linalg.norm", "linalg.vector_norm"), ((1, "ord"), _PLAIN_ORDERS)),
    **dict.fromkeys(("dist", "pairwise_distance"), ((2, "p"), _PLAIN_ORDERS)),
    "pad": ((2, "mode"), ("constant", "reflect", "circular")),
}

# In fp16 a draw can round to zero, whose logarithm is Gumbel noise of inf.
POSITIVE_DRAWS = ("exponential_",)

# Half on a GPU; on a CPU they compute in fp32 and round the result, so that devices agree.
NO_CPU_HALF_KERNEL = (
    *_names("avg_pool3d rrelu rrelu_"),
    *ANTIALIAS_OPS,
    # These do have one, but it works out coordinates, or sums over a window or over time, in half.
    *SAMPLERS,
    *RECURRENT_LAYERS,
    *_names("adaptive_avg_pool3d log_softmax special.log_softmax prod trace"),
)

# These need no repair on any other device.
REPAIRED_ONLY_ON_CPU = (
    *_names("avg_pool3d adaptive_avg_pool3d embedding rrelu rrelu_"),
    *ANTIALIAS_OPS,
)

# On a CPU these need fp32 weights beside a half input, to be as exact as on a GPU.
FP32_WEIGHTS_ON_CPU = _names("layer_norm group_norm batch_norm instance_norm")

# Ops that refuse mixed dtypes, and go to the widest one. Those that promote by themselves
# (add, cat, where, ...) need no wrapper.
PROMOTE = (
    *(name for name in PRODUCTS if name != "addmm"),
    *NORMS,
    *_names("""
        prelu bilinear dot vdot cross linalg.cross linalg.vecdot lerp heaviside isclose allclose
        meshgrid cartesian_prod index_add index_copy index_put index_reduce put masked_scatter
        scatter scatter_add scatter_reduce
    """),
    WEIGHT_NORM_OP,
)

# Ops that read rows of a table, and where they take the padding index and the sparse flag.
LOOKUPS = {
    "embedding": ((2, "padding_idx"), (4, "sparse")),
    "embedding_bag": ((8, "padding_idx"), (5, "sparse")),
}

# Ops that refuse mixed dtypes, and follow the operand at this position or keyword. A layer
# follows its weight, so that one fp32 tensor does not turn the rest of a half model into fp32.
FOLLOW = {
    **dict.fromkeys((*CONVOLUTIONS, *GENERAL_CONVOLUTIONS, "linear", "conv_tbc"), (1, "weight")),
    **dict.fromkeys(RECURRENT_CELLS, (2, "w_ih")),
    "addmm": (2, "mat2"),
    GROUPED_PRODUCT_OP: (1, "mat2"),
    **dict.fromkeys(("scaled_dot_product_attention", FLASH_ATTENTION_OP), (2, "value")),
    "fused_moving_avg_obs_fake_quant": (3, "running_min"),
    **dict.fromkeys(LOOKUPS, (0, "weight")),
    **dict.fromkeys(
        _names("""
            addmm_ addmv_ addr_ addbmm_ baddbmm_ lerp_ heaviside_ index_add_ index_copy_ index_put_
            index_reduce_ put_ masked_scatter_ scatter_ scatter_add_ scatter_reduce_
        """),
        (0, "input"),
    ),
}

RUNNING_NORMS = _names("batch_norm native_batch_norm instance_norm")

# Where the additive mask is. Narrowed, its -1e9 must not become -inf.
MASKS = {"scaled_dot_product_attention": (3, "attn_mask"), "baddbmm": (0, "input")}

# Ops that write a number into a tensor: one too large for half becomes the largest that fits.
FILLS = _names("""
    masked_fill masked_fill_ fill fill_ fill_diagonal_ index_fill index_fill_ full full_like
    new_full where scatter scatter_ pad constant_pad_nd threshold threshold_ nan_to_num nan_to_num_
    index_put_
""")

# Ops that compare with a number: one too large for half becomes infinite, hiding no overflow,
# and one too small stays off zero, so that it still guards a division.
BOUNDS = _names("""
    clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_ hardtanh hardtanh_
""")

# ---- the legacy amp.init(): refused on half tensors ----

BANNED = ("binary_cross_entropy", *(name + "_" for name in FP32_POINTWISE))
