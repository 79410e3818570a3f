//! A user's own access to textures, by the layouts that the documentation gives.

use std::ptr::null;

use opencl3::command_queue as cl;
use opencl3::event::Event;
use tenstow::{Raw, TextureScope};

/// The column, the row and the lane of the element that comes `index`-th in a tensor of this shape.
pub fn texel_of(scope: TextureScope, shape: &[usize], index: usize) -> [usize; 3] {
    let [_, channels, height, width] = shape[..] else { panic!("a texture has four axes") };
    let (n, c, h, w) =
        (index / width / height / channels, index / width / height % channels, index / width % height, index % width);
    match scope {
        TextureScope::Nhwc => [w * channels.div_ceil(4) + c / 4, n * height + h, c % 4],
        TextureScope::Pixels => [c / 4, (n * height + h) * width + w, c % 4],
        _ => [(h * width + w) * channels + c, n / 4, n % 4],
    }
}

/// Every lane of a `float32` image, row by row.
///
/// # Safety
/// `raw` is an initialised texture.
pub unsafe fn lanes(raw: Raw) -> Vec<f32> {
    let [width, height] = raw.extent.unwrap();
    let (mut lanes, origin, size) = (vec![0f32; 4 * width * height], [0; 3], [width, height, 1]);
    // SAFETY: the read blocks, and covers exactly the image.
    let read = unsafe {
        let to = lanes.as_mut_ptr().cast();
        cl::enqueue_read_image(raw.stream, raw.memory, 1, origin.as_ptr(), size.as_ptr(), 0, 0, to, 0, null())
    };
    Event::new(read.unwrap());
    lanes
}

/// The elements of a `float32` texture, in row-major order.
///
/// # Safety
/// `raw` is an initialised texture of that scope and shape.
pub unsafe fn peek_image(raw: Raw, scope: TextureScope, shape: &[usize]) -> Vec<f32> {
    // SAFETY: the contract is the same.
    let (lanes, width) = (unsafe { lanes(raw) }, raw.extent.unwrap()[0]);
    let texels = (0..shape.iter().product()).map(|index| texel_of(scope, shape, index));
    texels.map(|[x, y, lane]| lanes[4 * (y * width + x) + lane]).collect()
}

/// Queues a write of `colour` to the first `[columns, rows]` of an image, and does not wait for it.
///
/// # Safety
/// `raw` is a texture of at least that size, and may be written.
pub unsafe fn paint(raw: Raw, [columns, rows]: [usize; 2], colour: [f32; 4]) {
    let (origin, size) = ([0; 3], [columns, rows, 1]);
    // SAFETY: by the contract above; the driver copies the colour.
    let fill = unsafe {
        cl::enqueue_fill_image(
            raw.stream,
            raw.memory,
            colour.as_ptr().cast(),
            origin.as_ptr(),
            size.as_ptr(),
            0,
            null(),
        )
    };
    Event::new(fill.unwrap());
}
