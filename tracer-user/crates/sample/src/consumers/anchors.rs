//! The places in the kernel from which the consumers are read: their modules' symbols, and the
//! kernel's tree of devices. None of these needs a module's struct layout.

use std::cell::RefCell;
use std::collections::BTreeMap;

use qptrace_target::module_symbols::ModuleTables;
use qptrace_target::{KernelAddress, KernelMemory, MissingField};

use super::device_tree::DeviceTree;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Anchor {
    /// A module, and one of its symbols.
    Symbol(&'static str, &'static str),
    Class(&'static str),
}

#[derive(Default)]
pub struct Anchors {
    tables: Option<ModuleTables>,
    tree: Option<DeviceTree>,
    /// An anchor stays in its place for as long as its module is loaded.
    found: RefCell<BTreeMap<Anchor, KernelAddress>>,
}

impl Anchors {
    pub fn new(tables: Option<ModuleTables>, tree: Option<DeviceTree>) -> Self {
        Self {
            tables,
            tree,
            found: RefCell::default(),
        }
    }

    /// This must be called when a module comes or goes.
    pub fn forget(&mut self) {
        self.found.get_mut().clear();
    }

    pub fn tree(&self) -> Result<DeviceTree, MissingField> {
        self.tree.ok_or(MissingField("the kernel's devices"))
    }

    pub fn symbol(
        &self,
        memory: &dyn KernelMemory,
        module: &'static str,
        name: &'static str,
    ) -> Result<KernelAddress, MissingField> {
        let find = || self.tables?.address(memory, module, name);
        self.remembered(Anchor::Symbol(module, name), find)
            .ok_or(MissingField(name))
    }

    /// The class that sysfs shows as `class/NAME`.
    pub fn class(
        &self,
        memory: &dyn KernelMemory,
        name: &'static str,
    ) -> Result<KernelAddress, MissingField> {
        self.remembered(Anchor::Class(name), || self.tree?.class(memory, name))
            .ok_or(MissingField(name))
    }

    fn remembered(
        &self,
        anchor: Anchor,
        find: impl FnOnce() -> Option<KernelAddress>,
    ) -> Option<KernelAddress> {
        let mut found = self.found.borrow_mut();
        if let Some(address) = found.get(&anchor) {
            return Some(*address);
        }
        let address = find()?;
        found.insert(anchor, address);
        Some(address)
    }

    #[cfg(test)]
    pub fn define(&self, module: &'static str, name: &'static str, address: KernelAddress) {
        let symbol = Anchor::Symbol(module, name);
        self.found.borrow_mut().insert(symbol, address);
    }
}
