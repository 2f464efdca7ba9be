"""What every rank needs. The fork server imports it once for all of them."""

import warnings

import mindspeed_tp.megatron_adaptor  # noqa: F401

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron lists each optional package that is absent.
    import megatron.core  # noqa: F401
