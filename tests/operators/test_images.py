"""Operators that resample images, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import floats, ints, noise

# Pooling with a window of one pixel puts the channels last.
LAYOUTS = ["x = Identity(image)", "x = MaxPool<kernel_shape=[1,1]>(image)"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "attributes",
    [
        'mode="nearest"',
        'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
        'mode="nearest", coordinate_transformation_mode="align_corners", nearest_mode="ceil"',
        'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"',
        'mode="linear", coordinate_transformation_mode="align_corners"',
        'mode="linear", antialias=1',
        'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5',
    ],
)
def test_resize(check, layout, attributes):
    body = f"""{layout} up = Resize<{attributes}>(x, , whole) odd = Resize<{attributes}>(x, , uneven)
               s = Shape<end=2>(x) c = Concat<axis=0>(s, size) sized = Resize<{attributes}>(x, , , c)"""
    weights = {"whole": floats(1, 1, 3, 2), "uneven": floats(1, 1, 0.6, 1.7), "size": ints(4, 23)}
    check(body, {"image": noise(2, 19, 11, 8)}, weights, outputs="up, odd, sized")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (7, "Upsample<{}, scales=[1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, "Upsample<{}>(x, up)"),
        (10, "Resize<{}>(x, both)"),
        (11, "Resize<{}>(x, empty, both)"),
        (11, "Resize<{}>(x, empty, empty, sizes)"),
        (13, "Resize<{}>(x, , , sizes)"),
        (18, 'Resize<{}, axes=[3, 2], keep_aspect_ratio_policy="not_larger">(x, , , box)'),
    ],
)
def test_resize_follows_its_version_and_takes_empty_arguments(check, opset, call, mode):
    weights = {"up": floats(1, 1, 2, 1.5), "both": floats(1, 1, 0.6, 1.7), "empty": floats()}
    weights |= {"sizes": ints(1, 3, 4, 11), "box": ints(9, 20)}
    check("y = " + call.format(f'mode="{mode}"'), {"x": noise(1, 3, 7, 6)}, weights, opset=opset)


def test_nearest_resize_keeps_channels_last(check):
    body = """p = Conv(x, w) r = Resize<mode="nearest">(p, , scales) c = Concat<axis=1>(r, r) q = Conv(c, v)
              y = Transpose<perm=[0,2,3,1]>(q)"""
    weights = {"w": noise(8, 1, 1, 1), "v": noise(5, 16, 3, 3), "scales": floats(1, 1, 2, 2)}
    assert check(body, {"x": noise(1, 1, 6, 7)}, weights, fixed=True)["devices"][0]["launches"] <= 5


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_nearest_resize_of_integers(check, dtype):
    check(
        "y = Resize(x, , scales)", {"x": (noise(1, 2, 5, 6) ** 2 * 20).astype(dtype)}, {"scales": floats(1, 1, 1.5, 2)}
    )


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 6, 31), (6, 5, 16), "strides=[8], pads=[4,4]"),
        ((1, 70, 5, 6), (70, 67, 2, 2), "strides=[2,2]"),
        ((1, 4, 5, 6), (4, 1, 3, 4), "strides=[2,3], pads=[1,0,1,3], output_padding=[1,2]"),
        ((2, 6, 4, 5), (6, 2, 3, 2), "group=3, strides=[1,2], dilations=[2,3], pads=[5,1,0,0]"),
        ((1, 5, 4, 4), (5, 1, 4, 4), 'group=5, strides=[2,2], auto_pad="SAME_UPPER"'),
        ((1, 3, 4, 4), (3, 2, 1, 3), "strides=[3,2], output_shape=[11,8]"),
        ((1, 2, 3, 4, 3), (2, 3, 3, 2, 3), 'strides=[2,1,2], auto_pad="SAME_LOWER"'),
    ],
)
def test_conv_transpose(check, image, filters, attributes, constant):
    groups = int(attributes.partition("group=")[2][:1] or 1)
    x, w = {"x": noise(*image)}, {"w": noise(*filters), "b": noise(filters[1] * groups)}
    check(f"y = ConvTranspose<{attributes}>(x, w, b)", *((x, w) if constant else ({**x, **w}, {})), fixed=not constant)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(check, mode, padding):
    body = " ".join(
        f'y{aligned} = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)'
        for aligned in (0, 1)
    )
    check(body, {"x": noise(2, 19, 5, 6), "grid": noise(2, 7, 4, 2) * 1.5}, outputs="y0, y1")


@pytest.mark.parametrize("attributes", ["sampling_ratio=2", "spatial_scale=0.5", 'mode="max", sampling_ratio=3'])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(check, attributes, opset):
    regions = floats(1, 2, 20, 9, -3, 0.5, 4, 30, 5, 5, 5.5, 6).reshape(3, 4)
    inputs = {"x": noise(2, 17, 12, 14), "regions": regions, "images": ints(1, 0, 1)}
    check(f"y = RoiAlign<output_height=3, output_width=4, {attributes}>(x, regions, images)", inputs, opset=opset)


def test_deformable_conv(check):
    body = "y = DeformConv<group=2, offset_group=3, pads=[1,0,1,1], strides=[2,1]>(x, w, offsets, b, mask)"
    inputs = {"x": noise(2, 6, 7, 5), "offsets": noise(2, 36, 4, 5), "mask": noise(2, 18, 4, 5)}
    check(body, inputs, {"w": noise(4, 3, 3, 2), "b": noise(4)})


@pytest.mark.parametrize("window", ["strides=[2,2], pads=[1,1,1,1]", "strides=[2,3], ceil_mode=1"])
def test_pooling_with_indices_and_norms(check, window):
    body = f"""y, at = MaxPool<kernel_shape=[3,2], {window}>(x) norms = LpPool<kernel_shape=[3,2], p=3, {window}>(x)
               z, turned = MaxPool<kernel_shape=[3,2], storage_order=1, {window}>(x)"""
    check(body, {"x": noise(2, 3, 10, 7).round()}, outputs="y, at, turned, norms")


def test_columns_to_image(check):
    body = "y = Col2Im<strides=[2,1], pads=[1,0,1,1], dilations=[1,2]>(x, image, block)"
    check(body, {"x": noise(2, 18, 20)}, {"image": ints(7, 6), "block": ints(3, 2)})
