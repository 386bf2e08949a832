//! Struct offsets as data, whatever their source.

mod dwarf;
pub mod file;
pub mod module_file;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A member's offset and size in bytes. A whole struct is a field at offset 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub offset: u32,
    pub size: u32,
}

impl Field {
    pub const fn new(offset: u32, size: u32) -> Self {
        Self { offset, size }
    }

    /// What there is to know of `path`: a member's offset, or a whole struct's size.
    pub fn measure(self, path: &str) -> u32 {
        if path.contains('.') {
            self.offset
        } else {
            self.size
        }
    }

    /// The number of bytes that are read when the field is taken as a number.
    pub fn width(self) -> usize {
        self.size.clamp(1, 8) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the offset of {0} is not known")]
pub struct MissingField(pub &'static str);

/// The fields that one reader needs, and the module whose types describe them.
///
/// A name is a struct, or a path such as `mlx5_ib_qp.sq.head` that follows no pointer. Where
/// kernels differ, `a|b` is whichever of the two exists.
#[derive(Clone, Copy, Debug)]
pub struct FieldSet {
    pub module: &'static str,
    pub names: &'static [&'static str],
}

impl FieldSet {
    pub fn paths(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.iter().flat_map(|name| name.split('|'))
    }
}

/// The fields that are known, by their paths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout(BTreeMap<String, Field>);

impl Layout {
    pub fn insert(&mut self, path: &str, field: Field) {
        self.0.insert(path.to_owned(), field);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Field)> {
        self.0.iter().map(|(path, field)| (path.as_str(), *field))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<Field> {
        name.split('|').find_map(|path| self.0.get(path).copied())
    }

    pub fn require(&self, name: &'static str) -> Result<Field, MissingField> {
        self.get(name).ok_or(MissingField(name))
    }
}

impl<'a> Extend<(&'a str, Field)> for Layout {
    fn extend<T: IntoIterator<Item = (&'a str, Field)>>(&mut self, fields: T) {
        for (path, field) in fields {
            self.insert(path, field);
        }
    }
}

impl<'a> FromIterator<(&'a str, Field)> for Layout {
    fn from_iter<T: IntoIterator<Item = (&'a str, Field)>>(fields: T) -> Self {
        let mut layout = Self::default();
        layout.extend(fields);
        layout
    }
}

/// Declares a struct of [`Field`]s, with `FIELDS` to list them and `resolve` to fill them in.
/// The fields after `optional` may be unknown.
#[macro_export]
macro_rules! offsets {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident in $module:literal {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $path:literal,)*
        }
        $(optional {
            $($(#[$optional_meta:meta])* $optional_vis:vis $optional:ident: $optional_path:literal,)*
        })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $crate::Field,)*
            $($($(#[$optional_meta])* $optional_vis $optional: Option<$crate::Field>,)*)?
        }

        impl $name {
            pub const FIELDS: $crate::layout::FieldSet = $crate::layout::FieldSet {
                module: $module,
                names: &[$($path,)* $($($optional_path,)*)?],
            };

            pub fn resolve(
                layout: &$crate::Layout,
            ) -> Result<Self, $crate::MissingField> {
                Ok(Self {
                    $($field: layout.require($path)?,)*
                    $($($optional: layout.get($optional_path),)*)?
                })
            }
        }
    };
}
pub use offsets;
