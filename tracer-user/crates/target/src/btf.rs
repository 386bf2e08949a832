//! Looks up structs and functions in BTF, a module's too.
//!
//! This file only indexes the types. btf-rs, which decodes them all, took 240 to 380 million instructions
//! and up to 43 MB for the same lookups, and that would be most of a `scan`'s start.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;

use super::{Field, Layout};

const MAGIC: u16 = 0xeb9f;
/// Typedefs and anonymous members nest no deeper in any kernel; damaged BTF may loop.
const MAX_DEPTH: u32 = 16;

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const FLOAT: u32 = 16;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

pub struct Btf {
    /// A module's ids and string offsets go on from where the kernel's end.
    base: Option<Arc<Btf>>,
    first_id: u32,
    first_string: usize,
    types: Bytes,
    strings: Bytes,
    /// The offset of each type in `types`.
    starts: Vec<u32>,
    /// The id of each struct by a hash of its name, which saves copying the names.
    structs: FxHashMap<u64, u32>,
    functions: Vec<u32>,
}

struct Type<'a> {
    name: u32,
    kind: u32,
    count: usize,
    has_bitfields: bool,
    size_or_type: u32,
    /// What follows the common part, to the end of the section.
    rest: &'a [u8],
}

impl<'a> Type<'a> {
    fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let [name, info, size_or_type] = words(&mut bytes)?;
        Some(Self {
            name,
            kind: info >> 24 & 0x7f,
            count: (info & 0xff_ffff) as usize,
            has_bitfields: info >> 31 != 0,
            size_or_type,
            rest: bytes,
        })
    }

    fn len(&self) -> Option<usize> {
        let extra = match self.kind {
            INT | VARIABLE | DECLARATION_TAG => 4,
            ARRAY => 12,
            STRUCT | UNION | SECTION | ENUM64 => 12 * self.count,
            ENUM | PROTOTYPE => 8 * self.count,
            POINTER | FORWARD..=FUNCTION | FLOAT | TYPE_TAG => 0,
            _ => return None,
        };
        Some(12 + extra)
    }
}

fn words<const N: usize>(bytes: &mut &[u8]) -> Option<[u32; N]> {
    (bytes.len() >= N * 4).then(|| std::array::from_fn(|_| bytes.get_u32_le()))
}

fn hash(name: &[u8]) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, name)
}

impl Btf {
    /// A module's BTF needs vmlinux's as `base`.
    pub fn parse(bytes: &[u8], base: Option<Arc<Btf>>) -> Option<Self> {
        Self::from_file(bytes.to_vec(), base)
    }

    /// Like [`Self::parse`], but with no copy, as the kernel's BTF has several megabytes.
    pub fn from_file(bytes: Vec<u8>, base: Option<Arc<Btf>>) -> Option<Self> {
        let bytes = Bytes::from(bytes);
        let [
            magic,
            header,
            type_start,
            type_len,
            string_start,
            string_len,
        ] = words(&mut &bytes[..])?;
        if magic as u16 != MAGIC {
            return None;
        }
        let section = |start: u32, len: u32| {
            let rest = bytes.get(header as usize + start as usize..)?;
            Some(bytes.slice_ref(rest.get(..len as usize)?))
        };
        let mut btf = Self {
            first_id: base
                .as_ref()
                .map_or(1, |base| base.first_id + base.starts.len() as u32),
            first_string: base.as_ref().map_or(0, |base| base.strings.len()),
            base,
            types: section(type_start, type_len)?,
            strings: section(string_start, string_len)?,
            starts: Vec::new(),
            structs: FxHashMap::default(),
            functions: Vec::new(),
        };
        let mut start = 0;
        while start < btf.types.len() {
            let id = btf.first_id + btf.starts.len() as u32;
            let found = Type::parse(&btf.types[start..])?;
            btf.starts.push(start as u32);
            start += found.len()?;
            if found.kind == STRUCT && found.name != 0 {
                let name = hash(btf.name(found.name)?);
                btf.structs.entry(name).or_insert(id);
            } else if found.kind == FUNCTION {
                btf.functions.push(id);
            }
        }
        Some(btf)
    }

    fn strings_from(&self, offset: u32) -> Option<&[u8]> {
        match (offset as usize).checked_sub(self.first_string) {
            Some(local) => self.strings.get(local..),
            None => self.base.as_ref()?.strings_from(offset),
        }
    }

    fn name(&self, offset: u32) -> Option<&[u8]> {
        let rest = self.strings_from(offset)?;
        Some(&rest[..memchr::memchr(0, rest)?])
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        self.strings_from(offset).is_some_and(|rest| {
            rest.get(name.len()) == Some(&0) && rest.starts_with(name.as_bytes())
        })
    }

    fn by_id(&self, id: u32) -> Option<Type<'_>> {
        match id.checked_sub(self.first_id) {
            Some(local) => Type::parse(&self.types[*self.starts.get(local as usize)? as usize..]),
            None => self.base.as_ref()?.by_id(id),
        }
    }

    /// The type that lies behind any typedefs and qualifiers.
    fn plain(&self, mut id: u32) -> Option<Type<'_>> {
        for _ in 0..MAX_DEPTH {
            let found = self.by_id(id)?;
            if !matches!(found.kind, TYPEDEF..=RESTRICT | TYPE_TAG) {
                return Some(found);
            }
            id = found.size_or_type;
        }
        None
    }

    fn size(&self, id: u32, depth: u32) -> Option<u32> {
        let mut found = self.plain(id)?;
        match found.kind {
            POINTER => Some(8),
            ARRAY => {
                let [element, _, len] = words(&mut found.rest)?;
                self.size(element, depth.checked_sub(1)?)?.checked_mul(len)
            }
            _ => Some(found.size_or_type),
        }
    }

    /// The member's offset and type. The member may lie within anonymous structs and unions.
    fn member(&self, id: u32, name: &str, depth: u32) -> Option<(u32, u32)> {
        let mut parent = self
            .plain(id)
            .filter(|found| matches!(found.kind, STRUCT | UNION))?;
        for _ in 0..parent.count {
            let [member_name, member_type, bits] = words(&mut parent.rest)?;
            // A bitfield cannot be read as whole bytes.
            if !bits.is_multiple_of(8) || (parent.has_bitfields && bits >> 24 != 0) {
                continue;
            }
            if self.is_named(member_name, name) {
                return Some((bits / 8, member_type));
            }
            if member_name == 0
                && let Some((inner, found)) = self.member(member_type, name, depth.checked_sub(1)?)
            {
                return Some((inner.checked_add(bits / 8)?, found));
            }
        }
        None
    }

    pub fn struct_id(&self, name: &str) -> Option<u32> {
        if let Some(&id) = self.structs.get(&hash(name.as_bytes()))
            && self
                .by_id(id)
                .is_some_and(|found| self.is_named(found.name, name))
        {
            return Some(id);
        }
        self.base.as_ref()?.struct_id(name)
    }

    /// `path` is a struct's name, then its members', with dots between.
    pub fn field(&self, path: &str) -> Option<Field> {
        let mut names = path.split('.');
        let mut id = self.struct_id(names.next()?)?;
        let mut offset = 0u32;
        for name in names {
            let (member_offset, member_type) = self.member(id, name, MAX_DEPTH)?;
            offset = offset.checked_add(member_offset)?;
            id = member_type;
        }
        Some(Field::new(offset, self.size(id, MAX_DEPTH)?))
    }

    /// Like [`Self::field`], but only for a struct that the module itself defines. The kernel's types
    /// include the RDMA core's, which an out-of-tree module replaces under the same names.
    pub fn module_field(&self, path: &str) -> Option<Field> {
        let id = self.struct_id(path.split('.').next()?)?;
        if id < self.first_id {
            return None;
        }
        self.field(path)
    }

    /// The fields for those of `paths` that these types describe.
    pub fn layout<'a>(&self, paths: impl Iterator<Item = &'a str>, out_of_tree: bool) -> Layout {
        let lookup = if out_of_tree {
            Self::module_field
        } else {
            Self::field
        };
        paths
            .filter_map(|path| Some((path, lookup(self, path)?)))
            .collect()
    }

    /// Whether these bytes are a module's BTF, which goes on from a kernel's. Only a kernel's strings
    /// begin with the empty string.
    pub fn is_split(bytes: &[u8]) -> bool {
        words(&mut &*bytes).is_some_and(|[_, header, _, _, strings, _]| {
            bytes.get(header as usize + strings as usize) != Some(&0)
        })
    }

    /// The id and the number of arguments of a function that this module defines.
    pub fn function(&self, name: &str) -> Option<(u32, u32)> {
        self.functions.iter().find_map(|&id| {
            let function = self
                .by_id(id)
                .filter(|found| self.is_named(found.name, name))?;
            Some((id, self.by_id(function.size_or_type)?.count as u32))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(types: &[u32], strings: &[u8]) -> Vec<u8> {
        let len = types.len() as u32 * 4;
        let header = [
            u32::from(MAGIC) | 1 << 16,
            24,
            0,
            len,
            len,
            strings.len() as u32,
        ];
        let words = header
            .iter()
            .chain(types)
            .flat_map(|word| word.to_le_bytes());
        words.chain(strings.iter().copied()).collect()
    }

    /// `struct wq { int pad; union { int head; }; }`
    fn kernel() -> Vec<u8> {
        #[rustfmt::skip]
        let types = [
            0, INT << 24, 4, 32,
            0, UNION << 24 | 1, 4, 8, 1, 0,
            1, STRUCT << 24 | 2, 8, 4, 1, 0, 0, 2, 32,
        ];
        encode(&types, b"\0wq\0pad\0head\0")
    }

    #[test]
    fn a_modules_struct_is_followed_into_the_kernels_types() {
        let base = Btf::parse(&kernel(), None).map(Arc::new);
        // `struct qp { ...; struct wq sq; }`, with `sq` at byte 16.
        let module = encode(&[13, STRUCT << 24 | 1, 24, 16, 3, 128], b"qp\0sq\0");
        let btf = Btf::parse(&module, base).unwrap();
        assert_eq!(btf.field("qp.sq.head"), Some(Field::new(20, 4)));
        assert_eq!(btf.field("wq"), Some(Field::new(0, 8)));
        assert_eq!(btf.field("qp.sq.hea"), None);
    }

    #[test]
    fn an_out_of_tree_module_gets_none_of_the_kernels_structs() {
        let base = Btf::parse(&kernel(), None).map(Arc::new);
        let module = encode(&[13, STRUCT << 24 | 1, 24, 16, 3, 128], b"qp\0sq\0");
        assert!(Btf::is_split(&module) && !Btf::is_split(&kernel()));
        let btf = Btf::parse(&module, base).unwrap();
        assert_eq!(btf.module_field("qp.sq"), Some(Field::new(16, 8)));
        assert_eq!(btf.module_field("wq.head"), None);
    }

    proptest! {
        #![proptest_config(qptrace_testing::seeded())]

        #[test]
        fn damage_never_panics_or_invents_a_member(damage in prop::collection::vec((0..113usize, 0..20u8), 1..4)) {
            let mut bytes = kernel();
            for (place, value) in damage {
                bytes[place] = value;
            }
            if let Some(btf) = Btf::parse(&bytes, None) {
                btf.field("wq.head");
                prop_assert_eq!(btf.field("wq.tail"), None);
            }
        }
    }
}
