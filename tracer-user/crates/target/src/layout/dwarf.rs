//! Looks up structs in a module's DWARF.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use gimli::{
    AttributeValue, DwAt, EndianSlice, LittleEndian, SectionId, UnitOffset, constants as dw,
};
use object::{Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget};

use super::{Field, Layout};

/// Typedefs and anonymous members nest no deeper in any kernel; damaged DWARF may loop.
const MAX_DEPTH: u32 = 16;
/// The sections that are read. Those of locations and ranges are large, and say nothing of types.
const NEEDED: [SectionId; 7] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Entry<'a> = gimli::DebuggingInformationEntry<Reader<'a>>;

/// A section's bytes, with its relocations applied.
///
/// A module is not linked yet, so each reference between its sections is still a relocation.
fn relocated(file: &object::File, id: SectionId) -> Result<Vec<u8>> {
    if !NEEDED.contains(&id) {
        return Ok(Vec::new());
    }
    let Some(section) = file.section_by_name(id.name()) else {
        return Ok(Vec::new());
    };
    let mut bytes = section.uncompressed_data()?.into_owned();
    for (offset, relocation) in section.relocations() {
        let (RelocationKind::Absolute, RelocationTarget::Symbol(symbol)) =
            (relocation.kind(), relocation.target())
        else {
            continue;
        };
        let target = file.symbol_by_index(symbol)?.address();
        let value = target.wrapping_add_signed(relocation.addend());
        let width = usize::from(relocation.size() / 8).min(8);
        let place = bytes.get_mut(offset as usize..);
        let place = place.and_then(|rest| rest.get_mut(..width));
        place
            .context("a relocation lies outside its section")?
            .copy_from_slice(&value.to_le_bytes()[..width]);
    }
    Ok(bytes)
}

fn struct_of(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

/// The fields for those of `paths` that the file describes.
pub fn fields(file: &object::File, paths: &[&str]) -> Result<Layout> {
    let sections = gimli::DwarfSections::load(|id| relocated(file, id))?;
    let dwarf = sections.borrow(|bytes| EndianSlice::new(bytes, LittleEndian));
    let mut wanted: BTreeSet<_> = paths.iter().map(|path| struct_of(path)).collect();
    let mut layout = Layout::default();
    let mut headers = dwarf.units();
    while !wanted.is_empty()
        && let Some(header) = headers.next()?
    {
        let unit = dwarf.unit(header)?;
        let types = Types(unit.unit_ref(&dwarf));
        let mut tree = unit.entries_tree(None)?;
        let mut children = tree.root()?.children();
        while let Some(child) = children.next()? {
            let entry = child.entry();
            let is_defined = entry.tag() == dw::DW_TAG_structure_type
                && entry.attr_value(dw::DW_AT_declaration).is_none();
            if !is_defined {
                continue;
            }
            let Some(name) = types.name(entry).filter(|name| wanted.contains(name)) else {
                continue;
            };
            wanted.remove(name);
            for path in paths.iter().filter(|path| struct_of(path) == name) {
                if let Some(field) = types.field(entry.offset(), path) {
                    layout.insert(path, field);
                }
            }
        }
    }
    Ok(layout)
}

/// The types of one compilation unit.
struct Types<'a>(gimli::UnitRef<'a, Reader<'a>>);

fn number(entry: &Entry, name: DwAt) -> Option<u32> {
    entry.attr_value(name)?.udata_value()?.try_into().ok()
}

fn type_of(entry: &Entry) -> Option<UnitOffset> {
    match entry.attr_value(dw::DW_AT_type)? {
        AttributeValue::UnitRef(offset) => Some(offset),
        _ => None,
    }
}

impl<'a> Types<'a> {
    fn name(&self, entry: &Entry<'a>) -> Option<&'a str> {
        let name = self.0.attr_string(entry.attr_value(dw::DW_AT_name)?);
        name.ok()?.to_string().ok()
    }

    fn children(&self, parent: UnitOffset) -> Option<Vec<Entry<'a>>> {
        let mut tree = self.0.entries_tree(Some(parent)).ok()?;
        let mut nodes = tree.root().ok()?.children();
        let mut children = Vec::new();
        while let Some(node) = nodes.next().ok()? {
            children.push(node.entry().clone());
        }
        Some(children)
    }

    /// The type that lies behind any typedefs and qualifiers.
    fn plain(&self, mut offset: UnitOffset) -> Option<Entry<'a>> {
        for _ in 0..MAX_DEPTH {
            let entry = self.0.entry(offset).ok()?;
            match entry.tag() {
                dw::DW_TAG_typedef
                | dw::DW_TAG_const_type
                | dw::DW_TAG_volatile_type
                | dw::DW_TAG_restrict_type
                | dw::DW_TAG_atomic_type => offset = type_of(&entry)?,
                _ => return Some(entry),
            }
        }
        None
    }

    fn size(&self, offset: UnitOffset, depth: u32) -> Option<u32> {
        let entry = self.plain(offset)?;
        match entry.tag() {
            dw::DW_TAG_pointer_type => Some(8),
            dw::DW_TAG_array_type => {
                let element = self.size(type_of(&entry)?, depth.checked_sub(1)?)?;
                let dimensions = self.children(entry.offset())?;
                dimensions.iter().try_fold(element, |size, dimension| {
                    let from_bound = || number(dimension, dw::DW_AT_upper_bound)?.checked_add(1);
                    let count = number(dimension, dw::DW_AT_count).or_else(from_bound);
                    size.checked_mul(count.unwrap_or(0))
                })
            }
            _ => number(&entry, dw::DW_AT_byte_size),
        }
    }

    /// A union's members state no offset, and DWARF 2 states an offset as an expression.
    fn offset(&self, member: &Entry<'a>) -> Option<u32> {
        match member.attr_value(dw::DW_AT_data_member_location) {
            None => Some(0),
            Some(AttributeValue::Exprloc(expression)) => {
                match expression.operations(self.0.encoding()).next().ok()?? {
                    gimli::Operation::PlusConstant { value } => value.try_into().ok(),
                    _ => None,
                }
            }
            Some(constant) => constant.udata_value()?.try_into().ok(),
        }
    }

    /// The member's offset and type. The member may lie within anonymous structs and unions.
    fn member(&self, parent: UnitOffset, name: &str, depth: u32) -> Option<(u32, UnitOffset)> {
        let members = self.children(self.plain(parent)?.offset())?;
        // A bitfield cannot be read as whole bytes.
        let mut whole = members.iter().filter(|member| {
            member.tag() == dw::DW_TAG_member && member.attr_value(dw::DW_AT_bit_size).is_none()
        });
        whole.find_map(|member| match self.name(member) {
            Some(found) if found == name => Some((self.offset(member)?, type_of(member)?)),
            Some(_) => None,
            None => {
                let (inner, found) = self.member(type_of(member)?, name, depth.checked_sub(1)?)?;
                Some((self.offset(member)?.checked_add(inner)?, found))
            }
        })
    }

    fn field(&self, mut current: UnitOffset, path: &str) -> Option<Field> {
        let mut offset = 0u32;
        for name in path.split('.').skip(1) {
            let (inner, found) = self.member(current, name, MAX_DEPTH)?;
            offset = offset.checked_add(inner)?;
            current = found;
        }
        Some(Field::new(offset, self.size(current, MAX_DEPTH)?))
    }
}
