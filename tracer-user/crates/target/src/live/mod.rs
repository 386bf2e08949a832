//! The kernel that we run on.

pub mod bpf;
pub mod clock;
pub mod kmsg;
mod peek;
pub mod preflight;
pub mod sysfs;

use std::cell::{Cell, RefCell};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use qptrace_trace::{BootTime, Module, Record};

use self::kmsg::Kmsg;
use self::peek::Peek;
use super::btf::Btf;
use super::gate::RamGate;
use super::{
    Function, HostFacts, Jiffies, KernelAddress, KernelMemory, LoadedModules, PciFunction, Symbols,
    Target, Wanted,
};

/// `/proc/kallsyms` is read this many bytes at a time.
const KALLSYMS_RUN: u64 = 1 << 16;

pub struct LiveTarget {
    wanted: Wanted,
    memory: RamGate<Peek>,
    /// Listing symbols is slow, so the list that opened the memory serves once more.
    first_listing: Cell<Option<Listing>>,
    log: RefCell<Option<Kmsg>>,
}

/// The kernel's symbols, and the modules that were loaded when the symbols were listed.
struct Listing {
    modules: LoadedModules,
    symbols: Symbols,
}

impl LiveTarget {
    pub fn open(mut wanted: Wanted) -> Result<Self> {
        let platform = preflight::platform()?;
        wanted.symbols.extend(platform.arch.symbols());
        let modules = sysfs::loaded_modules(&wanted.modules);
        let symbols = read_symbols(&wanted)?;
        Ok(Self {
            memory: peek::open(platform, &symbols)?,
            first_listing: Cell::new(Some(Listing { modules, symbols })),
            log: RefCell::default(),
            wanted,
        })
    }
}

/// Gives `take` the file in runs of whole lines, as all of the file would be much of our peak memory.
fn read_kallsyms(mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut file = fs::File::open("/proc/kallsyms")?;
    let mut text = Vec::new();
    while (&mut file).take(KALLSYMS_RUN).read_to_end(&mut text)? > 0 {
        let whole = memchr::memrchr(b'\n', &text).map_or(0, |end| end + 1);
        take(&text[..whole]);
        text.drain(..whole);
    }
    Ok(())
}

fn read_symbols(wanted: &Wanted) -> Result<Symbols> {
    let mut symbols = Symbols::default();
    read_kallsyms(|lines| symbols.add_lines(lines, &wanted.symbols, &wanted.modules))
        .context("cannot read /proc/kallsyms")?;
    ensure!(
        symbols.has_addresses(),
        preflight::why_addresses_are_hidden()
    );
    Ok(symbols)
}

impl Target for LiveTarget {
    fn memory(&self) -> &dyn KernelMemory {
        &self.memory
    }

    fn begin_pass(&self) {
        self.memory.forget_mappings();
    }

    fn symbols(&self) -> Result<Symbols> {
        match self.first_listing.take() {
            Some(first) if first.modules == self.loaded_modules() => Ok(first.symbols),
            _ => read_symbols(&self.wanted),
        }
    }

    fn functions_at(&self, addresses: &[KernelAddress]) -> Vec<Function> {
        let mut functions = Vec::new();
        let _ = read_kallsyms(|lines| functions.extend(Function::at(lines, addresses)));
        functions
    }

    fn loaded_modules(&self) -> LoadedModules {
        sysfs::loaded_modules(&self.wanted.modules)
    }

    fn module(&self, name: &str) -> Module {
        sysfs::module(name)
    }

    fn btf(&self, name: &str, base: Option<Arc<Btf>>) -> io::Result<Btf> {
        let bytes = fs::read(Path::new("/sys/kernel/btf").join(name))?;
        let btf = Btf::from_file(bytes, base);
        let btf = btf.ok_or_else(|| io::Error::other("its BTF is of an unknown form"))?;
        if name == "vmlinux" {
            self.memory.raw().learn(&btf);
        }
        Ok(btf)
    }

    fn device_names(&self) -> Vec<String> {
        sysfs::rdma_devices()
    }

    fn bus_address(&self, device: &str) -> Option<String> {
        sysfs::link_name(&Path::new(sysfs::DEVICES).join(device).join("device"))
    }

    fn pci_functions(&self) -> Vec<PciFunction> {
        sysfs::pci_functions()
    }

    fn host(&self) -> HostFacts {
        sysfs::host()
    }

    fn now(&self) -> BootTime {
        clock::now()
    }

    fn wall_offset_ns(&self) -> i64 {
        clock::wall_offset_ns()
    }

    fn log_lag_ns(&self) -> i64 {
        clock::slew_ns()
    }

    fn jiffies(&self) -> Jiffies {
        self.memory.raw().jiffies()
    }

    fn read_log(&self, records: &mut Vec<Record>, limit: usize) -> io::Result<()> {
        let mut log = self.log.borrow_mut();
        let kmsg = log.take().map_or_else(Kmsg::open, Ok)?;
        log.insert(kmsg).read_into(records, limit);
        Ok(())
    }
}
