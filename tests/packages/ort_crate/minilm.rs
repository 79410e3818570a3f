//! Prints what the MiniLM file in its argument makes of a few tokens: from a plain run, and then through a binding.

use ort::memory::MemoryInfo;
use ort::session::Session;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::Tensor;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("name the model's file")?;
    let environment = ort::init().build()?;
    let builder = Session::builder(&environment)?.with_optimization_level(GraphOptimizationLevel::Level3)?;
    let mut session = builder.with_intra_threads(2)?.commit_from_file(path)?;
    let tensor = |values: [i64; 5]| Tensor::from_array(([1, 5], values.to_vec()));
    let inputs = [
        ("input_ids", tensor([101, 1037, 4937, 2938, 102])?),
        ("attention_mask", tensor([1; 5])?),
        ("token_type_ids", tensor([0; 5])?),
    ];
    let output = session.outputs()[0].name().to_owned();

    let views: Vec<_> = inputs.iter().map(|(name, value)| (*name, value.view())).collect();
    println!("{:?}", session.run(views)?[&*output].try_extract_tensor::<f32>()?.1);

    let mut binding = session.create_binding()?;
    inputs.iter().try_for_each(|(name, value)| binding.bind_input(*name, value))?;
    binding.bind_output_to_device(&output, &MemoryInfo::default())?;
    println!("{:?}", session.run_binding(&binding)?[&*output].try_extract_tensor::<f32>()?.1);
    Ok(())
}
