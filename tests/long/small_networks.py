"""Every family of 3D network in monai.networks.nets, and a few others: narrow and shallow, with every kind of
layer of the full network."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from support.onnx_models import volume


@dataclass
class Network:
    build: Callable
    size: tuple  # to run at
    example: tuple | None = (32, 32, 32)  # to export at, or None where the network fixes its size
    inputs: Callable = lambda batch, size: [volume(batch, 1, *size)]
    call: Callable = lambda model, *inputs: model(*inputs)
    batch: int | None = 3  # or None where tracing fixes it
    bound: float = 1e-4
    refused: str = ""  # the operator for which docs/models.md says that it is


def monai(name, *arguments, **options):
    def build():
        from monai.networks import nets

        return getattr(nets, name)(*arguments, **options)

    return build


def zoo(name):
    def build():
        from tvm_ops.bench.network_zoo import NETWORKS

        return NETWORKS[name].make()

    return build


def warping(build):
    """A network that predicts displacements, with the warp that applies them."""

    def both():
        import torch
        from monai.networks.blocks import Warp

        return torch.nn.ModuleList([build(), Warp()])

    return both


def warped(model, pair):
    flow = model[0](pair)
    return model[1](pair[:, :1], flow), flow


def dints():
    from monai.networks import nets

    paths = np.ones((2, 4), int)
    operations = np.arange(1, 9).reshape(2, 4) % 5
    space = nets.TopologyInstance([paths, operations], channel_mul=0.125, num_blocks=2, num_depths=2)
    return nets.DiNTS(space, 1, 2)


def vista():
    from monai.networks.nets import vista3d

    encoder = vista3d.SegResNetDS2(3, 8, 1, 8, norm="instance", blocks_down=(1, 1))
    head = vista3d.ClassMappingClassify(8, 8, use_mlp=True)
    return vista3d.VISTA3D(encoder, head, vista3d.PointMappingSAM(8, n_classes=8, last_supported=4))


def voxelmorph(**options):
    def build():
        from monai.networks import nets

        backbone = nets.VoxelMorphUNet(3, 2, 4, (4, 8, 8, 8), (4, 4))
        return nets.VoxelMorph(backbone, **options)

    return build


def volumes(*channels):
    return lambda batch, size: [volume(batch, count, *size, seed=at) for at, count in enumerate(channels)]


def with_timesteps(*channels):
    def inputs(batch, size):
        x, *others = volumes(*channels)(batch, size)
        return [x, np.arange(batch) * 7 + 3, *others]

    return inputs


def with_context(batch, size):
    return [*with_timesteps(1)(batch, size), volume(batch, 3, 6)]


_HIGH_RES = [
    {"name": "conv_0", "n_features": 4, "kernel_size": 3},
    {"name": "res_1", "n_features": 4, "kernels": (3, 3), "repeat": 1},
    {"name": "res_2", "n_features": 8, "kernels": (3, 3), "repeat": 1},
    {"name": "conv_1", "n_features": 8, "kernel_size": 1},
    {"name": "conv_2", "kernel_size": 1},
]
_MEDNEXT = {"kernel_size": 3, "blocks_down": (1,), "blocks_up": (1,), "blocks_bottleneck": 1}
_LEVELS = {"num_res_blocks": 1, "channels": (8, 8), "attention_levels": (False, True), "norm_num_groups": 4}
_SPADE = _LEVELS | {"spade_intermediate_channels": 4}
_VIT = {"hidden_size": 24, "mlp_dim": 16, "num_layers": 1, "num_heads": 2}
_DECODER = {"decoder_hidden_size": 24, "decoder_mlp_dim": 16, "decoder_num_layers": 1, "decoder_num_heads": 2}
_SEGRESNET = {"blocks_down": (1, 1), "blocks_up": (1,)}
_EFFICIENT = ["r1_k3_s11_e1_i32_o16_se0.25", "r2_k5_s22_e6_i16_o24_se0.25"]
_VQ = {"downsample_parameters": ((2, 4, 1, 1),), "upsample_parameters": ((2, 4, 1, 1, 0),)}
SMALL, ODD, SHAPED = (8, 12, 16), (17, 24, 35), (1, 8, 12, 16)

NETWORKS = {
    # Segmentation
    "unet": Network(monai("UNet", 3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1), SMALL),
    "basic_unet": Network(monai("BasicUNet", 3, 1, 2, (4, 4, 4, 8, 8, 4)), (32, 16, 48)),
    "unet_plus_plus": Network(monai("BasicUNetPlusPlus", 3, 1, 2, (4,) * 6), (32, 16, 48), batch=1),
    "dynunet": Network(
        monai("DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], res_block=True), SMALL
    ),
    "attention_unet": Network(monai("AttentionUnet", 3, 1, 2, (4, 8, 16), (2, 2)), SMALL),
    "nearest_unet": Network(zoo("unet"), (8, 16, 8)),
    "segresnet": Network(monai("SegResNet", 3, 8, 1, 2, **_SEGRESNET), (8, 12, 6)),
    "segresnet_vae": Network(monai("SegResNetVAE", SMALL, vae_nz=4, **_SEGRESNET), SMALL),
    "segresnet_ds": Network(monai("SegResNetDS", 3, 4, blocks_down=(1, 1, 1), dsdepth=2), SMALL),
    "segresnet_ds2": Network(monai("SegResNetDS2", 3, 4, blocks_down=(1, 1)), SMALL),
    "vnet": Network(monai("VNet", 3, 1, 2), (16, 16, 16), batch=1),
    "highresnet": Network(monai("HighResNet", 3, 1, 2, layer_params=_HIGH_RES), (7, 9, 12)),
    "mednext": Network(monai("MedNeXt", 3, 4, 1, 2, **_MEDNEXT, use_residual_connection=True), (8, 12, 6)),
    "mednext_grn": Network(monai("MedNeXt", 3, 4, 1, 2, **_MEDNEXT, global_resp_norm=True), (8, 12, 6)),
    "ahnet": Network(monai("AHNet", (1, 1, 1, 1), psp_block_num=2), (32, 32, 32), None, batch=1),
    "ahnet_linear": Network(
        monai("AHNet", (1, 1, 1, 1), psp_block_num=1, upsample_mode="trilinear"), (32, 32, 32), None, batch=1
    ),
    "daf3d": Network(monai("DAF3D", 1, 1), (16, 16, 16), None, batch=1),
    "dints": Network(dints, (8, 16, 24), None),
    "flexible_unet": Network(
        monai("FlexibleUNet", 1, 2, "resnet10", decoder_channels=(8, 8, 4, 4, 4), spatial_dims=3),
        (32, 64, 32),
        batch=1,
    ),
    "vista3d": Network(
        vista,
        SMALL,
        inputs=lambda batch, size: [volume(1, 1, *size), np.array([[1], [3]])],
        call=lambda model, x, classes: model(x, class_vector=classes),
        batch=None,
    ),
    "deepbet": Network(zoo("deepbet"), (64, 32, 96), (64, 64, 64), batch=1, bound=2e-3),
    # Transformers
    "unetr": Network(monai("UNETR", 1, 2, (32, 16, 32), 2, 24, 16, 2), (32, 16, 32), None),
    "swin_unetr": Network(
        monai("SwinUNETR", 1, 2, depths=(2, 1, 1, 1), feature_size=12), (32, 32, 64), None, batch=None
    ),
    "vit": Network(monai("ViT", 1, SMALL, 4, **_VIT, classification=True), SMALL, None),
    "vit_perceptron": Network(monai("ViT", 1, SMALL, 4, **_VIT, proj_type="perceptron"), SMALL, None),
    "vit_autoencoder": Network(monai("ViTAutoEnc", 1, SMALL, 4, deconv_chns=4, **_VIT), SMALL, None),
    "masked_autoencoder": Network(
        monai("MaskedAutoEncoderViT", 1, SMALL, 4, **_VIT, **_DECODER),
        SMALL,
        None,
        batch=None,
        refused="Multinomial",
    ),
    "navit": Network(
        monai("NaViT", 16, 4, 2, 24, 16, 1, 2),
        SMALL,
        None,
        call=lambda model, x: model([list(x)]),
        batch=None,
    ),
    "hyena_unetr": Network(
        monai("HyenaNDUNETR", 1, 2, (True, False, False, False), 12, depths=(1, 1, 1, 1)),
        (32, 32, 64),
        None,
        batch=None,
    ),
    # Classification
    "resnet": Network(monai("ResNet", "basic", [1] * 4, [4, 8, 8, 16], n_input_channels=1), ODD),
    "resnet_padded": Network(
        monai("ResNet", "bottleneck", [1] * 4, [2, 4, 4, 8], n_input_channels=1, shortcut_type="A"),
        ODD,
        None,
        batch=None,
    ),
    "densenet": Network(monai("DenseNet", 3, 1, 2, 8, 4, (2, 2)), ODD),
    "senet": Network(
        monai("SENet", 3, 1, "se_resnetxt_bottleneck", (1,) * 4, 2, 16, inplanes=8), ODD, None, batch=1
    ),
    "efficientnet": Network(monai("EfficientNet", _EFFICIENT, 3, 1, 2, 0.25, image_size=32), ODD),
    "convnext": Network(monai("ConvNeXt", 3, 1, 2, (1,) * 4, (4, 8, 8, 8)), (32, 64, 40), (64, 64, 64)),
    "regressor": Network(monai("Regressor", SHAPED, (2, 3), (4, 8), (2, 2)), SMALL, None),
    "classifier": Network(monai("Classifier", SHAPED, 3, (4, 8), (2, 2), last_act="softmax"), SMALL, None),
    "discriminator": Network(monai("Discriminator", SHAPED, (4, 8), (2, 2)), SMALL, None),
    "critic": Network(monai("Critic", SHAPED, (4, 8), (2, 2)), SMALL, None),
    "patch_discriminator": Network(monai("MultiScalePatchDiscriminator", 2, 1, 3, 4, 1), (24, 32, 40)),
    "fully_connected": Network(monai("FullyConnectedNet", 64, 2, (8,)), (4, 4, 4), None),
    # Registration. A warp fixes the batch that it is traced at. GlobalNet's displacements reach tens of
    # cells, and its warp multiplies their rounding by the steep slopes of noise.
    "regunet": Network(monai("RegUNet", 3, 2, 4, 2), SMALL, inputs=volumes(2)),
    "localnet": Network(
        warping(monai("LocalNet", 3, 2, 4, (0, 1, 2))), SMALL, None, volumes(2), warped, batch=2
    ),
    "globalnet": Network(
        warping(monai("GlobalNet", SMALL, 3, 2, 4, 2)), SMALL, None, volumes(2), warped, batch=2, bound=1e-3
    ),
    "voxelmorph": Network(voxelmorph(), SMALL, inputs=volumes(1, 1), batch=2),
    "voxelmorph_half": Network(
        voxelmorph(half_res=True, integration_steps=2), SMALL, None, volumes(1, 1), batch=2
    ),
    # Generation
    "autoencoder": Network(monai("AutoEncoder", 3, 1, 1, (4, 8), (2, 2), inter_channels=(8,)), SMALL),
    "variational": Network(
        monai("VarAutoEncoder", 3, SHAPED, 1, 4, (4, 8), (2, 2), use_mean_at_inference=True), SMALL, None
    ),
    "generator": Network(
        monai("Generator", (6,), (4, 2, 3, 4), (4, 1), (2, 2)), (), None, lambda batch, _: [volume(batch, 6)]
    ),
    "autoencoder_kl": Network(
        monai("AutoencoderKL", 3, **_LEVELS), SMALL, (8, 8, 8), call=lambda model, x: model.reconstruct(x)
    ),
    "autoencoder_kl_sampled": Network(
        monai("AutoencoderKL", 3, **_LEVELS), SMALL, None, refused="RandomNormalLike"
    ),
    "spade_autoencoder": Network(
        monai("SPADEAutoencoderKL", 3, 2, **_SPADE),
        SMALL,
        (8, 8, 8),
        volumes(1, 2),
        lambda model, *inputs: model.reconstruct(*inputs),
    ),
    "spade": Network(
        monai("SPADENet", 3, 1, 1, 2, SMALL, [4, 8], is_vae=False, spade_intermediate_channels=4),
        SMALL,
        None,
        volumes(2),
    ),
    "vqvae": Network(monai("VQVAE", 3, 1, 1, (8,), 1, (8,), **_VQ, embedding_dim=4), SMALL),
    "diffusion_unet": Network(
        monai("DiffusionModelUNet", 3, 1, 1, **_LEVELS), SMALL, (8, 8, 8), with_timesteps(1)
    ),
    "diffusion_conditioned": Network(
        monai("DiffusionModelUNet", 3, 1, 1, **_LEVELS, with_conditioning=True, cross_attention_dim=6),
        SMALL,
        (8, 8, 8),
        with_context,
    ),
    "spade_diffusion": Network(
        monai("SPADEDiffusionModelUNet", 3, 1, 1, 2, **_SPADE), SMALL, (8, 8, 8), with_timesteps(1, 2)
    ),
    "controlnet": Network(
        monai("ControlNet", 3, 1, **_LEVELS, conditioning_embedding_num_channels=(4,)),
        SMALL,
        (8, 8, 8),
        with_timesteps(1, 1),
    ),
}
