//! How soon a chain of eight large products returns, beside how long it takes to finish:
//! `cargo bench -p tenstow --bench queue -- opencl`.

use std::time::Instant;

use tenstow::{DType, Device, Result, SharedTensor, ops};

const SIZE: usize = 1024;
const ROUNDS: usize = 7;

fn main() -> Result<()> {
    let name = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or("opencl".into());
    let (gpu, mut x) = (Device::builder(&name).open()?, SharedTensor::new(DType::F32, &[SIZE; 2]));
    x.write_only(&gpu)?.fill(1.0 / SIZE as f32)?;
    // This compiles the kernel.
    ops::matmul(&gpu, &x, &x)?;

    for (memory, is_pooled) in [("new memory", false), ("pooled memory", true)] {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            gpu.synchronize()?;
            if !is_pooled {
                gpu.pool().trim();
            }
            let (start, mut products) = (Instant::now(), Vec::new());
            for _ in 0..8 {
                products.push(ops::matmul(&gpu, products.last().unwrap_or(&x), &x)?);
            }
            let returned = start.elapsed();
            assert_eq!(products[7].to_vec::<f32>()?[0], 1.0 / SIZE as f32);
            rounds.push((returned.div_duration_f64(start.elapsed()), returned, start.elapsed()));
        }
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, returned, finished) = rounds[ROUNDS / 2];
        println!("in {memory}: returns in {returned:.2?}, which is {ratio:.4} of the {finished:.2?} until it is read");
    }
    Ok(())
}
