//! What the storage registers hold while a region is being bound.

use tenstow_core::index::IndexVec;
use tenstow_ir::bytecode::StorageRegister;

use super::binding::StorageId;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Content {
    /// The region has not used the register, which holds whatever it held before.
    #[default]
    Untouched,
    Nothing,
    Storage(StorageId),
}

/// The registers. They are reused from binding to binding, so that a short region of a long program is cheap to bind.
#[derive(Default)]
pub(super) struct Registers {
    contents: IndexVec<StorageRegister, Content>,
    touched: Vec<StorageRegister>,
}

impl Registers {
    /// Makes all `count` registers untouched.
    pub fn reset(&mut self, count: usize) {
        self.touched.drain(..).for_each(|register| self.contents[register] = Content::Untouched);
        self.contents.resize(count, Content::Untouched);
    }

    pub fn get(&self, register: StorageRegister) -> Content {
        self.contents[register]
    }

    pub fn set(&mut self, register: StorageRegister, storage: Option<StorageId>) {
        let content = storage.map_or(Content::Nothing, Content::Storage);
        if std::mem::replace(&mut self.contents[register], content) == Content::Untouched {
            self.touched.push(register);
        }
    }

    /// The touched registers that hold a storage, in the order in which they were first touched.
    pub fn held(&self) -> impl Iterator<Item = (StorageRegister, StorageId)> {
        self.touched.iter().filter_map(|&register| match self.contents[register] {
            Content::Storage(storage) => Some((register, storage)),
            _ => None,
        })
    }
}
