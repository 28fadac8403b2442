//! What the types of the standard libraries of C++ and Rust mean, beyond what their fields say.

/// How a library's type keeps its contents, where its pointers have lost their type.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    /// As its pointers say.
    Declared,
    /// It keeps nothing alive.
    Weak,
    Text,
    /// An array of this parameter.
    Array(&'static str),
    /// Nodes that have this many words of links, and then this parameter.
    Nodes(&'static str, u64),
    /// hashbrown's: the elements lie below a byte for each.
    SwissTable,
    /// The block may go on with links to more of its kind.
    TreeNode,
    /// The start of a task of tokio, whose functions tell its type.
    Task,
}

/// `name` is without its arguments.
pub(super) fn storage(name: &str) -> Storage {
    match name {
        "__weak_ptr" | "weak_ptr" | "Weak" => Storage::Weak,
        "basic_string" | "String" => Storage::Text,
        "_Vector_base" => Storage::Array("_Tp"),
        "RawVec" => Storage::Array("T"),
        "_Hashtable" => Storage::Nodes("_Value", 1),
        "_Fwd_list_base" => Storage::Nodes("_Tp", 1),
        "_List_base" => Storage::Nodes("_Tp", 2),
        "_Rb_tree" => Storage::Nodes("_Val", 4),
        "RawTable" => Storage::SwissTable,
        "LeafNode" => Storage::TreeNode,
        "Header" => Storage::Task,
        _ => Storage::Declared,
    }
}

/// The members of libraries' types that point to the end of an array, or into one. Another points to its start.
pub(super) fn is_cursor(member: &str) -> bool {
    is_among("_M_finish _M_end_of_storage _M_cur _M_first _M_last __end_ __end_cap_ __cap_", member)
}

pub(super) const BUCKETS: &str = "_M_buckets";
/// Of a `shared_ptr`. After `make_shared` the object, which the word before points to, lies just behind the counts.
pub(super) const COUNTS: &str = "_M_pi";
/// The members that have a collection's length.
pub(super) const LENGTHS: [&str; 6] =
    ["_M_element_count", "_M_node_count", "_M_size", "len", "length", "items"];

const MAPS: &str = "map multimap unordered_map unordered_multimap flat_hash_map node_hash_map \
                    HashMap BTreeMap DashMap IndexMap";
const OTHERS: &str = "vector deque list forward_list array set multiset unordered_set unordered_multiset flat_hash_set \
                      Vec VecDeque LinkedList BinaryHeap HashSet BTreeSet DashSet IndexSet";
/// They hold one value, and a report speaks of that.
const WRAPPERS: &str = "unique_ptr shared_ptr optional Box Arc Rc ArcInner RcInner Option RefCell";
/// The same, but some libraries name the lock first.
const LOCKS: &str = "Mutex RwLock";

fn is_among(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|it| it == name)
}

/// For a collection, the name of its elements' type. Of a map, that is its values'.
pub(super) fn element_name(name: &str) -> Option<String> {
    let (base, arguments) = split(name);
    let index = is_among(MAPS, base).then_some(1).or(is_among(OTHERS, base).then_some(0))?;
    let mut element = *arguments.get(index)?;
    while let (base, arguments) = split(element)
        && let Some(inner) = if is_among(LOCKS, base) {
            arguments.last()
        } else {
            arguments.first().filter(|_| is_among(WRAPPERS, base))
        }
    {
        element = inner;
    }
    Some(short_name(element.trim_end_matches(['*', ' '])))
}

/// Without namespaces, allocators and hashers, as people say it.
pub(super) fn short_name(name: &str) -> String {
    const DEEPEST: usize = 3;
    fn shorten(name: &str, depth: usize) -> String {
        let (base, arguments) = split(name);
        let kept = match base {
            "basic_string" => return "string".into(),
            "pair" => 2,
            _ if is_among(MAPS, base) => 2,
            _ if is_among(OTHERS, base) || is_among(WRAPPERS, base) => 1,
            _ => arguments.len(),
        };
        let stars = &name[name.trim_end_matches('*').len()..];
        match Vec::from_iter(arguments.iter().take(kept).map(|it| shorten(it, depth + 1))) {
            arguments if arguments.is_empty() => base.into(),
            _ if depth >= DEEPEST => format!("{base}<…>{stars}"),
            arguments => format!("{base}<{}>{stars}", arguments.join(", ")),
        }
    }
    shorten(name, 0)
}

/// The last part of a name, and that part's generic arguments.
pub(super) fn split(name: &str) -> (&str, Vec<&str>) {
    let name = name.trim().trim_start_matches("const ").trim_end_matches(" const");
    let (mut depth, mut start, mut end, mut from, mut arguments) = (0usize, 0, name.len(), 0, Vec::new());
    for (at, letter) in name.char_indices() {
        match (letter, depth) {
            (':', 0) => (start, end, arguments) = (at + 1, name.len(), Vec::new()),
            ('<', 0) => (end, from) = (at, at + 1),
            (',' | '>', 1) if end < at => {
                arguments.push(name[from..at].trim());
                from = at + 1;
            }
            _ => {}
        }
        match letter {
            '<' | '(' | '[' => depth += 1,
            '>' | ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    (&name[start..end], arguments)
}

/// A variable or a function as its source names it, without what a compiler or a macro has added.
pub(super) fn source_name(symbol: &str) -> String {
    // `lazy_static` keeps its value in `<NAME as Deref>::deref::__stability::LAZY`.
    let lazy =
        symbol.strip_prefix('<').and_then(|rest| Some(rest.split_once(" as core::ops::deref::Deref>")?.0));
    let symbol = lazy.unwrap_or(symbol).replace("(anonymous namespace)::", "").replace("[abi:cxx11]", "");
    // C numbers the static variables of functions.
    let symbol = symbol.split("::{").next().and_then(|it| it.split(['.', '@']).next()).unwrap_or_default();
    let (mut name, mut depth) = (String::new(), 0usize);
    for letter in symbol.chars() {
        depth += usize::from(letter == '(');
        name.extend((depth == 0).then_some(letter));
        depth = depth.saturating_sub(usize::from(letter == ')'));
    }
    name.replace(" const::", "::")
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_collection_is_of_what_its_wrappers_hold() {
        let map = "unordered_map<long int, std::unique_ptr<net::Session, std::default_delete<net::Session> >, \
                   std::hash<long int> >";
        assert_eq!(
            (element_name(map), short_name(map)),
            (Some("Session".into()), "unordered_map<long int, unique_ptr<Session>>".into())
        );
        assert_eq!(element_name("vector<Order*, std::allocator<Order*> >").unwrap(), "Order");
        assert_eq!(
            element_name("Vec<alloc::vec::Vec<u8, alloc::alloc::Global>, alloc::alloc::Global>").unwrap(),
            "Vec<u8>"
        );
        assert_eq!(element_name("Session"), None);
    }

    #[test]
    fn a_variable_has_the_name_of_its_source() {
        let symbols = [
            "<app::CACHE as core::ops::deref::Deref>::deref::__stability::LAZY",
            "app::SEEN::{{constant}}::{{closure}}::VAL",
            "Registry::get(int)::instance[abi:cxx11]",
            "(anonymous namespace)::pool",
            "table.3",
        ];
        assert_eq!(
            symbols.map(source_name),
            ["app::CACHE", "app::SEEN", "Registry::get::instance", "pool", "table"]
        );
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn no_name_is_too_odd(name in "(map|Box|Vec|[<>(),:* é\\[\\]a]){0,14}") {
            prop_assert!(short_name(&name).len() <= 2 * name.len() + 8);
            prop_assert!(element_name(&name).is_none() || name.contains('<'));
            prop_assert!(source_name(&name).len() <= name.len());
        }
    }
}
