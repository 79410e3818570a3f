//! What a model takes and returns, and finding those by their names.

use std::collections::HashMap;

use tenstow::{Model, TensorInfo};

use crate::status::{Result, Status};

pub struct Signature {
    pub inputs: Declared,
    pub initializers: Declared,
    pub outputs: Declared,
}

impl Signature {
    pub fn of(model: &Model) -> Self {
        Self {
            inputs: Declared::new(model.inputs(), "input"),
            initializers: Declared::new(model.overridable_initializers(), "overridable initializer"),
            outputs: Declared::new(model.outputs(), "output"),
        }
    }

    /// The input or the overridable initializer of this name.
    pub fn input(&self, name: &str) -> Result<&TensorInfo> {
        let declared = if self.initializers.positions.contains_key(name) { &self.initializers } else { &self.inputs };
        Ok(&declared.list[declared.position(name)?])
    }
}

pub struct Declared {
    pub list: Vec<TensorInfo>,
    /// What messages call one of them.
    pub what: &'static str,
    positions: HashMap<String, usize>,
}

impl Declared {
    fn new(list: Vec<TensorInfo>, what: &'static str) -> Self {
        let positions = list.iter().enumerate().map(|(position, info)| (info.name.clone(), position)).collect();
        Self { list, what, positions }
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        self.positions.get(name).copied().ok_or_else(|| {
            const LISTED: usize = 8;
            let mut names: Vec<_> = self.list.iter().take(LISTED).map(|info| format!("'{}'", info.name)).collect();
            names.extend((self.list.len() > LISTED).then(|| format!("and {} more", self.list.len() - LISTED)));
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            Status::invalid(format_args!("the model has no {} '{name}'; it has {names}", self.what))
        })
    }
}
