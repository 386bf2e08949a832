//! The few symbols that we need, from text in the form of `/proc/kallsyms`.

use std::sync::Arc;

use super::KernelAddress;

/// Symbols in the order of their names. Static symbols in different modules may share a name.
#[derive(Clone, Debug, Default)]
pub struct Symbols(Vec<Symbol>);

#[derive(Clone, Debug)]
struct Symbol {
    name: Box<str>,
    module: Option<Arc<str>>,
    address: KernelAddress,
}

#[derive(Debug, PartialEq)]
pub struct Function {
    pub address: KernelAddress,
    /// `None` for the kernel itself.
    pub module: Option<String>,
    pub name: String,
}

impl Function {
    /// The functions in `kallsyms` that begin at one of these addresses.
    pub fn at(kallsyms: &[u8], addresses: &[KernelAddress]) -> Vec<Self> {
        let function = |line: &[u8]| {
            let address = u64::from_str_radix(str::from_utf8(line.get(..16)?).ok()?, 16).ok()?;
            let address = KernelAddress(address);
            if !addresses.contains(&address) {
                return None;
            }
            let mut words = str::from_utf8(line).ok()?.split_whitespace().skip(1);
            let is_code = words.next()?.eq_ignore_ascii_case("t");
            if !is_code {
                return None;
            }
            Some(Self {
                address,
                name: words.next()?.to_owned(),
                module: words
                    .next()
                    .map(|module| module.trim_matches(['[', ']']).to_owned()),
            })
        };
        let lines = kallsyms.split(|byte| *byte == b'\n');
        lines.filter_map(function).collect()
    }
}

impl Symbols {
    /// Keeps the symbols called `names`, and all symbols of `modules`.
    pub fn parse(kallsyms: &[u8], names: &[&str], modules: &[&str]) -> Self {
        let mut symbols = Self::default();
        symbols.add_lines(kallsyms, names, modules);
        symbols
    }

    pub fn add_lines(&mut self, kallsyms: &[u8], names: &[&str], modules: &[&str]) {
        let known = self.0.len();
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', kallsyms) {
            self.add(&kallsyms[start..end], names, modules);
            start = end + 1;
        }
        if self.0.len() > known {
            self.0.sort_by(|left, right| left.name.cmp(&right.name));
        }
    }

    /// Keeps the symbol of a line such as `ffffffffc0a01000 t name\t[module]`, if it is wanted.
    fn add(&mut self, line: &[u8], names: &[&str], modules: &[&str]) -> Option<()> {
        let address = line.get(..16)?;
        let mut name = line.get(19..)?;
        let mut module = None;
        if let Some(rest) = name.strip_suffix(b"]") {
            let tab = memchr::memchr(b'\t', rest)?;
            name = &rest[..tab];
            module = rest.get(tab + 2..);
        }
        let among = |list: &[&str], text: &[u8]| list.iter().any(|item| item.as_bytes() == text);
        if among(names, name) || module.is_some_and(|module| among(modules, module)) {
            let address = u64::from_str_radix(str::from_utf8(address).ok()?, 16).ok()?;
            self.0.push(Symbol {
                name: String::from_utf8_lossy(name).into(),
                module: module.map(|module| self.shared_name(module)),
                address: KernelAddress(address),
            });
        }
        Some(())
    }

    /// A module's symbols come one after the other, so they can share one copy of its name.
    fn shared_name(&self, module: &[u8]) -> Arc<str> {
        match self.0.last().and_then(|last| last.module.as_ref()) {
            Some(last) if last.as_bytes() == module => last.clone(),
            _ => String::from_utf8_lossy(module).into(),
        }
    }

    /// Whether the addresses are real. Without privilege they all read as zero.
    pub fn has_addresses(&self) -> bool {
        self.0.iter().any(|symbol| !symbol.address.is_null())
    }

    /// Whether the module was loaded. Only a module whose symbols were kept is known here.
    pub fn has_module(&self, module: &str) -> bool {
        self.address(Some(module), "__this_module").is_some()
    }

    /// The addresses of a module's symbols that have `part` in their names.
    pub fn named_with(&self, module: &str, part: &str) -> impl Iterator<Item = KernelAddress> {
        let is_wanted = move |symbol: &&Symbol| {
            symbol.module.as_deref() == Some(module) && symbol.name.contains(part)
        };
        self.0.iter().filter(is_wanted).map(|symbol| symbol.address)
    }

    /// `module` is `None` for the kernel itself.
    pub fn address(&self, module: Option<&str>, name: &str) -> Option<KernelAddress> {
        let first = self.0.partition_point(|symbol| &*symbol.name < name);
        let mut named = self.0[first..]
            .iter()
            .take_while(|symbol| &*symbol.name == name);
        Some(
            named
                .find(|symbol| symbol.module.as_deref() == module)?
                .address,
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_that_repeats_is_told_apart_by_module() {
        let kallsyms = b"ffffffff81000010 d devices\nffffffffc0000020 d devices\t[ib_core]\n\
                         ffffffffc0000030 d devices\t[other]\nffffffff81000040 T unwanted\n";
        let symbols = Symbols::parse(kallsyms, &[], &["ib_core"]);
        let address = KernelAddress(0xffff_ffff_c000_0020);
        assert_eq!(symbols.address(Some("ib_core"), "devices"), Some(address));
        assert_eq!(symbols.address(Some("other"), "devices"), None);
        assert_eq!(symbols.address(None, "unwanted"), None);
    }

    #[test]
    fn an_address_is_named_only_if_a_function_begins_there() {
        let kallsyms = b"ffffffffc0000010 t x_poll_cq\t[x]\nffffffffc0000020 d x_group\t[x]\n";
        let addresses = [0x10, 0x20, 0x30].map(|low| KernelAddress(0xffff_ffff_c000_0000 + low));
        let expected = Function {
            address: addresses[0],
            module: Some("x".to_owned()),
            name: "x_poll_cq".to_owned(),
        };
        assert_eq!(Function::at(kallsyms, &addresses), [expected]);
    }

    proptest! {
        #![proptest_config(qptrace_testing::seeded())]

        #[test]
        fn only_wanted_symbols_come_out_of_any_text(text in "([0-9a-f]{15,17} d [ab\t\\[\\]]{0,6}\n){0,9}") {
            let symbols = Symbols::parse(text.as_bytes(), &["a"], &[]);
            prop_assert!(symbols.0.iter().all(|symbol| &*symbol.name == "a"));
        }
    }
}
