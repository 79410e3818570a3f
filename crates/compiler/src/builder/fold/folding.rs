//! Small constants that are computed from others each time that they are read.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Identity, Layout, Operand, Result, Source};

use crate::builder::host::{Bytes, launch, read};

/// The launches that write the buffers of one folded node, or the parts of one concatenation.
pub(super) struct Folding {
    pub backend: Arc<dyn Backend>,
    /// A number of its own, which is higher than those of the foldings that it reads.
    pub number: usize,
    pub writers: Box<[Writer]>,
    /// The bytes of each result.
    pub sizes: Box<[usize]>,
}

/// One launch, whose outputs are views of the results.
pub(super) struct Writer {
    pub primitive: Primitive,
    pub inputs: Box<[Input]>,
    pub outputs: Box<[Operand]>,
    pub dims: Box<[i64]>,
}

pub(super) struct Input {
    pub constant: Constant,
    pub dtype: DType,
    pub layout: Layout,
}

pub(super) enum Constant {
    Stored(Arc<dyn Source>),
    Folded(Folded),
}

/// One result of a folding.
#[derive(Clone)]
pub(super) struct Folded {
    pub folding: Arc<Folding>,
    pub index: usize,
}

/// The results of foldings, by the numbers of those.
type Results = BTreeMap<usize, Vec<Bytes>>;

impl Folding {
    /// How many foldings it takes to compute this one.
    pub fn length(&self) -> usize {
        1 + self.ancestors().len()
    }

    /// The results. Each folding behind them is computed once, however many ways lead to it, and dropped after its last use.
    pub fn compute(&self) -> Result<Vec<Bytes>> {
        let (ancestors, mut known) = (self.ancestors(), Results::new());
        for (&number, (folding, _)) in &ancestors {
            let results = folding.compute_from(&known)?;
            known.retain(|earlier, _| ancestors[earlier].1 > number);
            known.insert(number, results);
        }
        self.compute_from(&known)
    }

    /// The foldings that this one depends on by their numbers, each with the number of the last that reads it.
    fn ancestors(&self) -> BTreeMap<usize, (&Self, usize)> {
        let (mut found, mut pending) = (BTreeMap::new(), vec![self]);
        while let Some(reader) = pending.pop() {
            for input in reader.writers.iter().flat_map(|writer| &writer.inputs) {
                let Constant::Folded(Folded { folding, .. }) = &input.constant else { continue };
                let (_, last_reader) = found.entry(folding.number).or_insert_with(|| {
                    pending.push(folding);
                    (&**folding, 0)
                });
                *last_reader = reader.number.max(*last_reader);
            }
        }
        found
    }

    fn compute_from(&self, known: &Results) -> Result<Vec<Bytes>> {
        let operand = |Input { constant, dtype, layout }: &Input| match constant {
            Constant::Stored(source) => read(&**source, *dtype, layout.clone()),
            Constant::Folded(Folded { folding, index }) => {
                read(&known[&folding.number][*index], *dtype, layout.clone())
            }
        };
        let mut results: Vec<_> = self.sizes.iter().copied().map(Bytes::zeroed).collect();
        for Writer { primitive, inputs, outputs, dims } in &self.writers {
            if outputs.iter().any(|output| !output.layout.is_empty()) {
                let inputs = inputs.iter().map(operand).collect::<Result<_>>()?;
                launch(&*self.backend, primitive, inputs, dims, outputs, &mut results)?;
            }
        }
        Ok(results)
    }
}

impl Source for Folded {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.folding.compute()?[self.index].read(offset, bytes)
    }

    fn identify(&self, identity: &mut Identity) {
        // The result is small, and many ways may lead to each folding behind it.
        match self.folding.compute() {
            Ok(results) => results[self.index].identify(identity),
            Err(_) => identity.add(("unreadable", Arc::as_ptr(&self.folding), self.index)),
        }
    }
}
