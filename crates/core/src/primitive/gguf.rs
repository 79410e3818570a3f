//! The quantisation blocks of GGUF files, as ONNX's `DequantizePacked` defines them.
//!
//! However a format scatters its bits, each value comes to `(code - zero) * scale + offset`. It has a code of its own,
//! and shares the scale and the offset with its group.

use half::f16;

/// A layout of quantisation blocks, by GGUF's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, non_camel_case_types)]
pub enum GgufFormat {
    Q1_0,
    Q2_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q8_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_K,
    IQ4_NL,
    IQ4_XS,
    TQ1_0,
    TQ2_0,
    MXFP4,
    NVFP4,
}

/// What a format holds beside the codes of a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GgufScaling {
    /// A scale that is a `float16`.
    Half,
    /// A scale that needs `float32`.
    Single,
    /// A scale and an offset.
    Affine,
}

/// The sizes in a quantisation block of one [`GgufFormat`].
#[derive(Clone, Copy)]
pub struct GgufBlock {
    /// The bytes that the block takes.
    pub bytes: usize,
    /// The values that it holds.
    pub values: usize,
    /// The values that share a scale.
    pub group: usize,
    /// The bits that hold any code: 2, 4 or 8.
    pub bits: usize,
    /// The code that stands for zero.
    pub zero: u8,
    /// The kind of the scales.
    pub scaling: GgufScaling,
}

impl GgufBlock {
    /// The most values in a block.
    pub const MAX_VALUES: usize = 256;
    /// The most groups in a block.
    pub const MAX_GROUPS: usize = 16;
}

/// The levels of the non-linear formats, and twice those of 4-bit floats.
const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const FLOAT4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl GgufFormat {
    /// Every format.
    pub const ALL: [Self; 20] = {
        use GgufFormat::*;
        [
            Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS, TQ1_0,
            TQ2_0, MXFP4, NVFP4,
        ]
    };

    /// The sizes in one block.
    pub fn block(self) -> GgufBlock {
        use GgufScaling::*;
        let (bytes, values, group, bits, zero, scaling) = match self {
            Self::Q1_0 => (18, 128, 128, 2, 1, Half),
            Self::Q2_0 => (18, 64, 64, 2, 1, Half),
            Self::Q4_0 => (18, 32, 32, 4, 8, Half),
            Self::Q4_1 => (20, 32, 32, 4, 0, Affine),
            Self::Q5_0 => (22, 32, 32, 8, 16, Half),
            Self::Q5_1 => (24, 32, 32, 8, 0, Affine),
            Self::Q8_0 => (34, 32, 32, 8, 128, Half),
            Self::Q8_1 => (36, 32, 32, 8, 128, Half),
            Self::Q2_K => (84, 256, 16, 2, 0, Affine),
            Self::Q3_K => (110, 256, 16, 4, 4, Single),
            Self::Q4_K => (144, 256, 32, 4, 0, Affine),
            Self::Q5_K => (176, 256, 32, 8, 0, Affine),
            Self::Q6_K => (210, 256, 16, 8, 32, Single),
            Self::Q8_K => (292, 256, 256, 8, 128, Single),
            Self::IQ4_NL => (18, 32, 32, 8, 128, Half),
            Self::IQ4_XS => (136, 256, 32, 8, 128, Single),
            Self::TQ1_0 => (54, 256, 256, 2, 1, Half),
            Self::TQ2_0 => (66, 256, 256, 2, 1, Half),
            Self::MXFP4 => (17, 32, 32, 8, 128, Single),
            Self::NVFP4 => (36, 64, 16, 8, 128, Half),
        };
        GgufBlock { bytes, values, group, bits, zero, scaling }
    }

    /// Fills `codes`, which has one for each value, from the bytes of a block.
    pub fn codes(self, block: &[u8], codes: &mut [u8]) {
        let signed = |codes: &mut [u8], bytes: &[u8]| {
            codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte ^ 0x80);
        };
        let levels = |codes: &mut [u8], levels: &[i8; 16]| {
            codes.iter_mut().for_each(|code| *code = levels[usize::from(*code & 15)] as u8 ^ 0x80);
        };
        codes.fill(0);
        match self {
            Self::Q1_0 => add_planes::<1, 1>(codes, &block[2..], 1),
            Self::Q2_0 => add_planes::<2, 1>(codes, &block[2..], 0),
            Self::Q4_0 | Self::Q4_1 => add_planes::<4, 16>(codes, &block[block.len() - 16..], 0),
            Self::Q5_0 | Self::Q5_1 => {
                let (high, low) = block[block.len() - 20..].split_at(4);
                add_planes::<4, 16>(codes, low, 0);
                add_planes::<1, 1>(codes, high, 4);
            }
            Self::Q8_0 => signed(codes, &block[2..]),
            Self::Q8_1 | Self::Q8_K => signed(codes, &block[4..]),
            Self::Q2_K => add_planes::<2, 32>(codes, &block[16..80], 0),
            Self::Q3_K => {
                add_planes::<2, 32>(codes, &block[32..96], 0);
                add_planes::<1, 32>(codes, &block[..32], 2);
            }
            Self::Q4_K => add_planes::<4, 32>(codes, &block[16..], 0),
            Self::Q5_K => {
                add_planes::<4, 32>(codes, &block[48..], 0);
                add_planes::<1, 32>(codes, &block[16..48], 4);
            }
            Self::Q6_K => {
                add_planes::<4, 64>(codes, &block[..128], 0);
                add_planes::<2, 32>(codes, &block[128..192], 4);
            }
            Self::IQ4_NL | Self::IQ4_XS | Self::MXFP4 => {
                add_planes::<4, 16>(codes, &block[block.len() - codes.len() / 2..], 0);
                levels(codes, if self == Self::MXFP4 { &FLOAT4 } else { &NON_LINEAR });
            }
            Self::NVFP4 => {
                add_planes::<4, 8>(codes, &block[4..], 0);
                levels(codes, &FLOAT4);
            }
            Self::TQ1_0 => {
                // A byte is a fraction of 256, and its codes are that fraction's digits in base 3.
                let digits = [(0..32, 5), (32..48, 5), (48..52, 4)].into_iter().flat_map(|(bytes, count)| {
                    (0..count).flat_map(move |digit| {
                        block[bytes.clone()].iter().map(move |byte| u16::from(byte.wrapping_mul(3u8.pow(digit))))
                    })
                });
                codes.iter_mut().zip(digits).for_each(|(code, fraction)| *code = (fraction * 3 / 256) as u8);
            }
            Self::TQ2_0 => add_planes::<2, 32>(codes, &block[..64], 0),
        }
    }

    /// Fills `groups`, which has a scale and an offset for each group, from the bytes of a block.
    pub fn scales(self, block: &[u8], groups: &mut [[f32; 2]]) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let mut each = |of: &dyn Fn(usize) -> [f32; 2]| {
            groups.iter_mut().enumerate().for_each(|(index, group)| *group = of(index));
        };
        let mut six_bits = [0; GgufBlock::MAX_GROUPS];
        match self {
            Self::Q1_0 | Self::Q2_0 | Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Q8_1 | Self::IQ4_NL => {
                each(&|_| [half(0), 0.0])
            }
            Self::TQ1_0 | Self::TQ2_0 => each(&|_| [half(block.len() - 2), 0.0]),
            Self::Q4_1 | Self::Q5_1 => each(&|_| [half(0), half(2)]),
            Self::Q8_K => each(&|_| [f32::from_le_bytes([block[0], block[1], block[2], block[3]]), 0.0]),
            Self::Q2_K => {
                each(&|group| [half(80) * f32::from(block[group] & 15), -half(82) * f32::from(block[group] >> 4)])
            }
            Self::Q3_K => {
                add_planes::<4, 8>(&mut six_bits, &block[96..104], 0);
                add_planes::<2, 4>(&mut six_bits, &block[104..108], 4);
                each(&|group| [half(108) * (f32::from(six_bits[group]) - 32.0), 0.0]);
            }
            Self::Q4_K | Self::Q5_K => each(&|group| {
                // The last four groups borrow the spare bits of the first four.
                let [scale, least] = [0, 1].map(|which| match block[4 + 4 * which + group % 4] {
                    byte if group < 4 => byte & 63,
                    byte => (byte >> 6) << 4 | block[8 + group] >> (4 * which) & 15,
                });
                [half(0) * f32::from(scale), -half(2) * f32::from(least)]
            }),
            Self::Q6_K => each(&|group| [half(208) * f32::from(block[192 + group] as i8), 0.0]),
            Self::IQ4_XS => {
                add_planes::<4, 1>(&mut six_bits, &block[4..8], 0);
                add_planes::<2, 1>(&mut six_bits, &block[2..4], 4);
                each(&|group| [half(0) * (f32::from(six_bits[group]) - 32.0), 0.0]);
            }
            Self::MXFP4 => each(&|_| [power_of_two(i32::from(block[0]) - 128), 0.0]),
            // Half of an 8-bit float without a sign, whose NaN counts as zero.
            Self::NVFP4 => each(&|group| match (i32::from(block[group] >> 3 & 15), f32::from(block[group] & 7)) {
                _ if block[group] == 127 => [0.0; 2],
                (0, fraction) => [fraction * power_of_two(-10), 0.0],
                (exponent, fraction) => [(8.0 + fraction) * power_of_two(exponent - 11), 0.0],
            }),
        }
    }
}

/// Adds fields of `BITS` bits to `codes`, moved up by `shift`. Each run of `RUN` bytes gives the lowest field of every
/// byte, then the next field of every byte, and so on.
#[inline]
fn add_planes<const BITS: usize, const RUN: usize>(codes: &mut [u8], bytes: &[u8], shift: u32) {
    for (planes, bytes) in codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / BITS).zip(bytes.as_chunks::<RUN>().0) {
        for (index, plane) in planes.iter_mut().enumerate() {
            for (code, byte) in plane.iter_mut().zip(bytes) {
                *code |= (byte >> (index * BITS) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}

/// Exact for subnormal results too.
fn power_of_two(exponent: i32) -> f32 {
    f64::from_bits(((1023 + exponent) as u64) << 52) as f32
}
