//! Makes one read of the running kernel's memory, through the same RAM gate and eBPF reader that
//! qptrace uses. The scenarios in `memory_gate.rs` run this program. It is not shipped.

use std::num::ParseIntError;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use qptrace_target::live::{LiveTarget, preflight};
use qptrace_target::{KernelAddress, Target, Wanted};

#[derive(Parser)]
struct Args {
    /// In hex after 0x, or in decimal
    #[arg(value_parser = number)]
    address: u64,
    /// How many bytes to print
    len: u16,
}

fn number(text: &str) -> Result<u64, ParseIntError> {
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => text.parse(),
    }
}

fn read(address: KernelAddress, len: usize) -> Result<Vec<u8>> {
    preflight::check()?;
    let target = LiveTarget::open(Wanted {
        symbols: Vec::new(),
        modules: Vec::new(),
    })?;
    let bytes = target.memory().bytes(address, len);
    bytes.with_context(|| format!("cannot read {address:?}"))
}

fn main() -> ExitCode {
    let args = Args::parse();
    match read(KernelAddress(args.address), args.len.into()) {
        Ok(bytes) => {
            let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            println!("{}", hex.join(" "));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("peek: {error:#}");
            ExitCode::from(2)
        }
    }
}
