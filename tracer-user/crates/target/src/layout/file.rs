//! The layout file, which `qptrace layout` writes and `--layout` reads.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Layout;

const FORMAT: u32 = 1;
/// This size has room for a thousand builds of each module.
const MAX_BYTES: u64 = 64 << 20;
/// No driver's struct comes near this size.
const MAX_OFFSET: u32 = 1 << 24;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayoutFile {
    qptrace_layout: u32,
    tool_version: String,
    /// One module may be here in several builds.
    pub modules: Vec<ModuleLayout>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModuleLayout {
    pub name: String,
    pub build_id: String,
    /// `DWARF` or `BTF`.
    pub made_from: String,
    pub fields: Layout,
}

impl LayoutFile {
    pub fn new(modules: Vec<ModuleLayout>) -> Self {
        Self {
            qptrace_layout: FORMAT,
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            modules,
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
        Self::parse(&bytes)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            qptrace_layout: u32,
        }
        let Version { qptrace_layout } = serde_json::from_slice(bytes)
            .context("it is not one that \"qptrace layout\" wrote, or it was cut short")?;
        ensure!(
            qptrace_layout == FORMAT,
            "it has format {qptrace_layout} and this qptrace reads {FORMAT}; write it again with \
             \"qptrace layout\""
        );
        let file: Self = serde_json::from_slice(bytes).context("it is damaged")?;
        for (path, field) in file.modules.iter().flat_map(|module| module.fields.iter()) {
            ensure!(
                field.offset.max(field.size) < MAX_OFFSET,
                "it is damaged: {path:?} lies outside any struct"
            );
        }
        Ok(file)
    }

    /// The fields for this very build of a module. `None` if the file has nothing on the module, and
    /// an error if the file has only other builds.
    pub fn fields(&self, name: &str, build_id: Option<&str>) -> Option<Result<&Layout, String>> {
        let mut builds = self.modules.iter().filter(|module| module.name == name);
        let other = builds.clone().next()?.build_id.escape_debug();
        let same = builds.find(|module| Some(module.build_id.as_str()) == build_id);
        Some(same.map(|module| &module.fields).ok_or_else(|| {
            let loaded = build_id.unwrap_or("none");
            format!("it is for build id {other}, and the loaded module has {loaded}")
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Field;

    /// What `qptrace layout` wrote for Debian's 5.10.0-32-amd64.
    const FORMAT_1: &str = include_str!("format-1.json");

    fn refusal(text: &str) -> String {
        format!("{:#}", LayoutFile::parse(text.as_bytes()).unwrap_err())
    }

    #[test]
    fn a_format_1_file_serves_its_own_build_and_no_other() {
        let file = LayoutFile::parse(FORMAT_1.as_bytes()).unwrap();
        let core = file.modules.iter().find(|module| module.name == "ib_core");
        let own = file.fields("ib_core", Some(&core.unwrap().build_id));
        let number = own.unwrap().unwrap().get("ib_qp.qp_num");
        assert_eq!(number, Some(Field::new(176, 4)));
        for other in [Some("00ff"), None] {
            let refused = file.fields("ib_core", other).unwrap().unwrap_err();
            assert!(refused.contains("build id"), "{refused}");
        }
        assert_eq!(file.fields("ib_mthca", Some("00ff")), None);
    }

    #[test]
    fn other_files_are_refused_with_the_reason() {
        let newer = FORMAT_1.replace("\"qptrace_layout\": 1", "\"qptrace_layout\": 2");
        assert!(refusal(&newer).contains("format 2"));
        assert!(refusal("{}").contains("not one that"));
        assert!(refusal(&FORMAT_1[..500]).contains("cut short"));
        assert!(refusal(&FORMAT_1.replace(": 176,", ": 4000000000,")).contains("outside any"));
    }

    proptest! {
        #![proptest_config(qptrace_testing::seeded())]

        #[test]
        fn a_file_that_opens_after_damage_has_only_sane_offsets(place in 0..FORMAT_1.len(), digits in "[0-9]{1,12}") {
            let damaged = [&FORMAT_1[..place], &digits, &FORMAT_1[place..]].concat();
            for module in LayoutFile::parse(damaged.as_bytes()).into_iter().flat_map(|file| file.modules) {
                prop_assert!(module.fields.iter().all(|(_, field)| field.offset < MAX_OFFSET));
            }
        }
    }
}
