//! Small ONNX models, built in memory.

use prost::Message;
use tenstow_onnx::proto;

pub const FLOAT: i32 = 1;
pub const INT64: i32 = 7;
pub const FLOAT16: i32 = 10;
const UINT8: i32 = 2;

#[derive(Default)]
pub struct Onnx(proto::Graph);

impl Onnx {
    /// An axis of size -1 is dynamic.
    pub fn input(mut self, name: &str, elem_type: i32, shape: &[i64]) -> Self {
        let dim = shape.iter().map(|&size| proto::Dimension { dim_value: Some(size), ..Default::default() }).collect();
        let tensor_type = Some(proto::TensorType { elem_type, shape: Some(proto::Shape { dim }) });
        self.0.input.push(proto::ValueInfo { name: name.into(), r#type: Some(proto::Type { tensor_type }) });
        self
    }

    pub fn weight(self, name: &str, dims: &[i64]) -> Self {
        self.floats(name, dims, |index| ((index * index % 101) as f32 - 50.0) / 200.0)
    }

    /// A weight of noise, scaled so that a sum over `fan_in` of its elements keeps the size of its input.
    pub fn trained(self, name: &str, dims: &[i64], fan_in: i64) -> Self {
        let (mut rng, scale) = (self.rng(), (3.0 / fan_in as f32).sqrt());
        self.floats(name, dims, |_| (2.0 * rng.f32() - 1.0) * scale)
    }

    pub fn floats(self, name: &str, dims: &[i64], value: impl FnMut(i64) -> f32) -> Self {
        self.raw(name, FLOAT, dims, (0..dims.iter().product()).map(value).flat_map(f32::to_le_bytes).collect())
    }

    /// A weight of random bytes.
    pub fn bytes(self, name: &str, dims: &[i64]) -> Self {
        let mut bytes = vec![0; dims.iter().product::<i64>() as usize];
        self.rng().fill(&mut bytes);
        self.raw(name, UINT8, dims, bytes)
    }

    /// Makes `float16` of all `float32` inputs and weights so far.
    pub fn halved(mut self) -> Self {
        let inputs = self.0.input.iter_mut().filter_map(|input| input.r#type.as_mut()?.tensor_type.as_mut());
        inputs.filter(|input| input.elem_type == FLOAT).for_each(|input| input.elem_type = FLOAT16);
        for tensor in self.0.initializer.iter_mut().filter(|tensor| tensor.data_type == FLOAT) {
            let floats = tensor.raw_data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            let halves: Vec<u8> = floats.flat_map(|value| tenstow::f16::from_f32(value).to_le_bytes()).collect();
            (tensor.data_type, tensor.raw_data) = (FLOAT16, halves.into());
        }
        self
    }

    fn rng(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.0.initializer.len() as u64)
    }

    fn raw(mut self, name: &str, data_type: i32, dims: &[i64], bytes: Vec<u8>) -> Self {
        let (name, dims, raw_data) = (name.into(), dims.into(), bytes.into());
        self.0.initializer.push(proto::Tensor { name, dims, data_type, raw_data, ..Default::default() }.into());
        self
    }

    pub fn scalar(self, name: &str, value: i64) -> Self {
        self.raw(name, INT64, &[], value.to_le_bytes().into())
    }

    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.raw(name, INT64, &[values.len() as i64], values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn number(self, name: &str, value: f32) -> Self {
        self.floats(name, &[], |_| value)
    }

    /// Adds nodes written as `output = Operator input input attribute=1,2`, one to a line. An input `_` is left out.
    /// Several outputs are joined by commas, and an operator may start with its domain and a dot.
    pub fn nodes(mut self, text: &str) -> Self {
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let words: Vec<_> = line.split_whitespace().collect();
            let (domain, op_type) = words[2].rsplit_once('.').unwrap_or(("", words[2]));
            let output = words[0].split(',').map(Into::into).collect();
            let mut node = proto::Node { output, op_type: op_type.into(), domain: domain.into(), ..Default::default() };
            for word in &words[3..] {
                match word.split_once('=') {
                    Some((name, values)) => {
                        let ints: Vec<i64> = values.split(',').map(|value| value.parse().unwrap()).collect();
                        let attribute = proto::Attribute { name: name.into(), i: ints[0], ints, ..Default::default() };
                        node.attribute.push(attribute.into());
                    }
                    None => node.input.push(word.trim_matches('_').into()),
                }
            }
            self.0.node.push(node);
        }
        self
    }

    /// Gives the last node a subgraph.
    pub fn subgraph(mut self, name: &str, graph: proto::Graph) -> Self {
        let attribute = proto::Attribute { name: name.into(), g: Some(Box::new(graph)), ..Default::default() };
        self.0.node.last_mut().unwrap().attribute.push(attribute.into());
        self
    }

    pub fn graph(mut self, outputs: &[&str]) -> proto::Graph {
        self.0.output = outputs.iter().map(|&name| proto::ValueInfo { name: name.into(), r#type: None }).collect();
        self.0
    }

    pub fn finish(self, outputs: &[&str]) -> Vec<u8> {
        let opsets = [("", 17), ("com.microsoft", 1)].into_iter();
        let opset_import =
            opsets.map(|(domain, version)| proto::OperatorSet { domain: domain.into(), version }).collect();
        proto::Model { ir_version: 8, graph: Some(self.graph(outputs)), opset_import, ..Default::default() }
            .encode_to_vec()
    }
}

/// Takes `ids [batch, length]` below 50 and `image [batch, 3, height, width]`.
pub fn every_primitive() -> Vec<u8> {
    let inputs = Onnx::default().input("ids", INT64, &[-1, -1]).input("image", FLOAT, &[-1, 3, -1, -1]);
    let weights = inputs.weight("table", &[50, 24]).weight("square", &[24, 24]).weight("gain", &[24]);
    let weights = weights.weight("filters", &[20, 3, 3, 3]).weight("per_channel", &[20, 1, 3, 3]);
    let nodes = "
        shape = Shape ids
        length = Gather shape one
        positions = Range zero length one
        rows = Gather table ids
        unit = LayerNormalization rows gain
        queries = MatMul unit square
        keys = Transpose unit perm=0,2,1
        scores = MatMul queries keys
        weights = Softmax scores
        attended = MatMul weights rows
        summed = CumSum attended one
        text = Softmax summed
        features = Conv image filters pads=1,1,1,1
        filtered = Conv features per_channel group=20 pads=1,1,1,1
        pooled = MaxPool filtered kernel_shape=2,2 strides=2,2
        waves = Sin pooled
        picture = GlobalAveragePool waves";
    weights.scalar("zero", 0).scalar("one", 1).nodes(nodes).finish(&["text", "picture", "positions", "shape"])
}

/// Waits until `count` of the runtime's workers have parked.
pub fn wait_until_threads_sleep(count: usize) {
    let asleep = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let states = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("stat")).ok());
        states.filter(|state| state.contains("(tenstow-") && state.contains(") S ")).count()
    };
    while asleep() < count {
        std::thread::yield_now();
    }
}
