//! The kernel's consumers of RDMA: what each QP serves, and whether a storage client has lost its
//! connection. One file for each.

mod blocked;
mod iser;
pub mod job;
mod lustre;
mod mounts;
mod nfs;
mod nvme;
mod reader;
mod scsi;
mod srp;

use std::sync::Arc;

use self::blocked::Tasks;
use self::mounts::Mounts;
pub use self::reader::{Client, Connection, Stamp};
use self::reader::{ConsumerSpec, Node, Reader};
use crate::target::btf::Btf;
use crate::target::layout::FieldSet;
use crate::target::layout::file::LayoutFile;
use crate::target::module_symbols::{MODULE_LIST, ModuleTables};
use crate::target::{KernelAddress, KernelMemory, Layout, LoadedModules, Symbols, Target};
use crate::trace::{Blocked, Serves};

const CONSUMERS: &[ConsumerSpec] = &[nvme::SPEC, nfs::SPEC, srp::SPEC, iser::SPEC, lustre::SPEC];

const FIRST_TASK: &str = "init_task";
pub const SYMBOLS: [&str; 2] = [FIRST_TASK, MODULE_LIST];

fn field_sets() -> impl Iterator<Item = &'static FieldSet> {
    CONSUMERS.iter().flat_map(|spec| spec.fields)
}

/// Every module whose coming or going changes what we can see.
pub fn modules() -> Vec<&'static str> {
    let owners = CONSUMERS.iter().map(|spec| spec.module);
    let mut modules: Vec<_> = owners.chain(field_sets().map(|set| set.module)).collect();
    modules.sort_unstable();
    modules.dedup();
    modules.retain(|module| *module != "vmlinux");
    modules
}

/// Every path that is read of one module's structs.
pub fn paths_of(module: &str) -> impl Iterator<Item = &'static str> {
    let own = field_sets().filter(move |set| set.module == module);
    own.flat_map(FieldSet::paths)
}

pub struct Consumers {
    vmlinux: Arc<Btf>,
    file: Option<LayoutFile>,
    no_btf: bool,
    pub tables: Option<ModuleTables>,
    tasks: Option<Tasks>,
    mounts: Option<Mounts>,
    loaded: LoadedModules,
    readers: Vec<(&'static str, Box<dyn Reader>)>,
    /// The modules whose structs are not known, each with its list of clients if it keeps one.
    unread: Vec<(&'static str, Option<KernelAddress>)>,
}

impl Consumers {
    /// Nothing is read until [`Self::follow_modules`].
    pub fn new(
        vmlinux: Arc<Btf>,
        symbols: &Symbols,
        file: Option<LayoutFile>,
        no_btf: bool,
    ) -> Self {
        let first_task = symbols.address(None, FIRST_TASK);
        Self {
            tables: ModuleTables::new(&vmlinux, symbols),
            tasks: first_task.and_then(|first| Tasks::new(&vmlinux, first)),
            mounts: first_task.and_then(|first| Mounts::new(&vmlinux, first)),
            vmlinux,
            file,
            no_btf,
            loaded: LoadedModules::new(),
            readers: Vec::new(),
            unread: Vec::new(),
        }
    }

    /// Opens the readers anew if modules have come or gone.
    pub fn follow_modules(&mut self, target: &dyn Target, loaded: &LoadedModules) {
        if *loaded == self.loaded {
            return;
        }
        let loaded = loaded.clone();
        (self.loaded, self.readers, self.unread) = (loaded, Vec::new(), Vec::new());
        let tables = self.tables;
        let symbol = |module: &str, name: &str| tables?.address(target.memory(), module, name);
        for spec in CONSUMERS {
            let needed = spec
                .fields
                .iter()
                .map(|set| set.module)
                .chain([spec.module]);
            if needed
                .filter(|own| *own != "vmlinux")
                .any(|own| !self.loaded.contains_key(own))
            {
                continue;
            }
            match (spec.open)(&self.layout(target, spec), &symbol) {
                Some(reader) => self.readers.push((spec.module, reader)),
                None => {
                    let clients = spec.client_list.and_then(|name| symbol(spec.module, name));
                    self.unread.push((spec.module, clients));
                }
            }
        }
    }

    fn layout(&self, target: &dyn Target, spec: &ConsumerSpec) -> Layout {
        let of_module = |set: &FieldSet| {
            if set.module == "vmlinux" {
                return Some(self.vmlinux.layout(set.paths(), false));
            }
            let module = target.module(set.module);
            let filed = self.file.as_ref();
            let filed = filed.and_then(|file| file.fields(set.module, module.build_id.as_deref()));
            filed.and_then(Result::ok).cloned().or_else(|| {
                let base = Some(self.vmlinux.clone());
                let btf = (!self.no_btf).then(|| target.btf(set.module, base).ok())??;
                Some(btf.layout(set.paths(), module.out_of_tree))
            })
        };
        let mut layout = Layout::default();
        for own in spec.fields.iter().filter_map(of_module) {
            layout.extend(own.iter());
        }
        layout
    }

    fn node<'a>(&'a self, memory: &'a dyn KernelMemory) -> Node<'a> {
        let mounts = self.mounts.as_ref();
        Node { memory, mounts }
    }

    /// Mounts are looked up anew after this.
    pub fn forget_mounts(&self) {
        self.mounts.iter().for_each(Mounts::forget);
    }

    /// What a QP of the module `owner` is there for.
    pub fn serves(
        &self,
        memory: &dyn KernelMemory,
        owner: &str,
        qp: impl FnOnce() -> Connection,
    ) -> Option<Serves> {
        let (_, reader) = self.readers.iter().find(|(module, _)| *module == owner)?;
        reader.serves(&self.node(memory), &qp())
    }

    /// Each storage client's connection. `None` if a list changed while it was read.
    pub fn clients(
        &self,
        memory: &dyn KernelMemory,
        devices: &[KernelAddress],
    ) -> Option<Vec<Client>> {
        let (node, mut all) = (self.node(memory), Vec::new());
        for (_, reader) in &self.readers {
            all.extend(reader.clients(&node, devices).ok()?);
        }
        Some(all)
    }

    /// The tasks that each of these clients holds up.
    pub fn blocked(&self, memory: &dyn KernelMemory, clients: &[&Client]) -> Option<Vec<Blocked>> {
        let waiters = self.tasks.as_ref()?.waiters(memory).ok()?;
        Some(
            clients
                .iter()
                .map(|client| blocked::by(client, &waiters))
                .collect(),
        )
    }

    /// The modules that cannot be read, and whether each is known to have a client.
    pub fn unread(&self, memory: &dyn KernelMemory) -> impl Iterator<Item = (&'static str, bool)> {
        let has_any = move |list| memory.pointer(list).is_ok_and(|first| first != list);
        let unread = self.unread.iter();
        unread.map(move |(module, list)| (*module, list.is_some_and(has_any)))
    }
}
