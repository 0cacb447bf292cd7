//! Which of the crate's modules use which. A name counts for the file that defines it, whoever passes it on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, ItemMod, ItemUse, Macro, Token, UseTree, Visibility};

/// From the crate's root.
type Name = Vec<String>;

/// What a folder's `mod.rs` is called among its children.
const OWN_FILE: &str = "mod";

#[derive(Default)]
struct Module {
    /// Those with a file, in the order of their declarations.
    children: Vec<String>,
    /// What each `use` calls a path, as it is written.
    aliases: BTreeMap<String, Name>,
    mentions: Vec<Name>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test = |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test))
}

/// Each path in `tree`, with what it is called from there on.
fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<(String, Name)> {
    let with = |last: &syn::Ident| match last == "self" && !prefix.is_empty() {
        true => prefix.to_vec(),
        false => [prefix, &[last.to_string()]].concat(),
    };
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident)),
        UseTree::Name(name) => vec![(with(&name.ident).pop().unwrap(), with(&name.ident))],
        UseTree::Rename(rename) => vec![(rename.rename.to_string(), with(&rename.ident))],
        UseTree::Glob(_) => vec![("*".to_owned(), prefix.to_vec())],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, prefix)).collect(),
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.content.is_none() {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        for (alias, path) in flatten(&item.tree, &[]) {
            if matches!(item.vis, Visibility::Inherited) && !is_for_tests(&item.attrs) {
                self.mentions.push(path.clone());
            }
            self.aliases.insert(alias, path);
        }
    }

    fn visit_macro(&mut self, call: &Macro) {
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        arguments.iter().flatten().for_each(|argument| self.visit_expr(argument));
        visit::visit_macro(self, call);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.get_ident().is_none_or(|word| self.aliases.contains_key(&word.to_string())) {
            self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn read(source: &Path) -> Self {
        let (mut modules, mut unread) = (BTreeMap::new(), vec![Name::new()]);
        while let Some(name) = unread.pop() {
            let stem = source.join(name.join("/"));
            let files = [stem.join("lib.rs"), stem.join("mod.rs"), stem.with_extension("rs")];
            let text = files.iter().find_map(|file| std::fs::read_to_string(file).ok()).unwrap();
            let (mut module, items): (_, Vec<Item>) =
                (Module::default(), syn::parse_file(&text).unwrap().items);
            items.iter().for_each(|item| module.visit_item(item));
            unread.extend(
                module.children.iter().map(|child| [&name[..], std::slice::from_ref(child)].concat()),
            );
            modules.insert(name, module);
        }
        Self(modules)
    }

    /// The module that defines what `path` means in `at`. For another crate's name, that is `at`.
    fn home_of(&self, path: &[String], mut at: Name) -> Name {
        for (index, segment) in path.iter().enumerate() {
            let module = &self.0[&at];
            match (segment.as_str(), module.aliases.get(segment)) {
                ("crate", _) => at.clear(),
                ("super", _) => drop(at.pop()),
                ("self", _) => {}
                _ if module.children.contains(segment)
                    && (index + 1 < path.len() || !module.aliases.contains_key(segment)) =>
                {
                    at.push(segment.clone())
                }
                (_, Some(meant))
                    if meant[0] != *segment || meant.len() > 1 && module.children.contains(segment) =>
                {
                    return self.home_of(&[meant, &path[index + 1..]].concat(), at);
                }
                _ => break,
            }
        }
        at
    }

    /// Pairs in one folder where the first, or a file under it, uses the second.
    fn uses(&self) -> BTreeSet<(Name, Name)> {
        let mentions =
            self.0.iter().flat_map(|(user, module)| module.mentions.iter().map(move |path| (user, path)));
        let as_siblings = |(user, path): (&Name, &Name)| {
            let home = self.home_of(path, user.clone());
            let [user, home] = [user, &home].map(|name| [&name[..], &[OWN_FILE.to_owned()]].concat());
            let parting = user.iter().zip(&home).position(|(own, other)| own != other)?;
            Some((user[..=parting].to_vec(), home[..=parting].to_vec()))
        };
        mentions.filter_map(as_siblings).collect()
    }

    /// The uses that are part of a cycle, or lie between two.
    fn cycles(&self) -> Vec<String> {
        let mut uses = self.uses();
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = uses.iter().cloned().unzip();
            let before = uses.len();
            uses.retain(|(from, to)| used.contains(from) && users.contains(to));
            if uses.len() == before {
                return uses
                    .iter()
                    .map(|(from, to)| format!("{} uses {}", from.join("::"), to.join("::")))
                    .collect();
            }
        }
    }
}

fn our_crate() -> Crate {
    Crate::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))
}

#[test]
fn no_modules_of_a_folder_use_each_other_in_a_circle() {
    assert_eq!(our_crate().cycles(), [""; 0]);
}

#[test]
fn a_top_module_uses_only_those_listed_below_it() {
    let ours = our_crate();
    let place = |name: &Name| ours.0[&Name::new()].children.iter().position(|child| *child == name[0]);
    let upward: Vec<_> = ours.uses().into_iter().filter(|(from, to)| place(from) > place(to)).collect();
    assert_eq!(upward, []);
}

#[test]
fn a_circle_is_found_through_a_folder_a_macro_and_a_name_passed_on() {
    let source = tempfile::tempdir().unwrap();
    ["b", "c"].iter().for_each(|folder| std::fs::create_dir(source.path().join(folder)).unwrap());
    for (file, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A;"),
        ("a.rs", "pub struct A(crate::b::Inner, super::c::C);"),
        ("b/mod.rs", "mod inner; pub use inner::Inner;"),
        ("b/inner.rs", "use crate::{A as Outer}; pub struct Inner(Box<Outer>);"),
        ("c/mod.rs", "mod d; pub use d::D; pub struct C(D);"),
        ("c/d.rs", "pub struct D; fn f() { dbg!(super::C(D)); }"),
    ] {
        std::fs::write(source.path().join(file), text).unwrap();
    }
    assert_eq!(
        Crate::read(source.path()).cycles(),
        ["a uses b", "b uses a", "c::d uses c::mod", "c::mod uses c::d"]
    );
}
