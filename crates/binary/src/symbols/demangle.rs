//! Linker names to the names in the source.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// Back references let a short name stand for a vast one.
const MAX_LENGTH: usize = 16 << 10;

/// What compilers append, after a dot, to the pieces and copies of a function.
const CLONE_MARKS: [&str; 9] =
    ["cold", "constprop", "isra", "llvm", "localalias", "lto_priv", "part", "specialized", "__uniq"];

/// Demangles a C++ or Rust name, and leaves any other as it is. The result has no symbol version
/// (`@GLIBC_2.2.5`), clone mark (`.cold`, `.isra.0`), Rust hash or C++ return type.
pub fn demangle(symbol: &str) -> Cow<'_, str> {
    // glibc calls its own functions by aliases with this prefix.
    let name = without_suffixes(symbol.strip_prefix("__GI_").unwrap_or(symbol));
    let mut out = Bounded(String::new());
    let written = if !name.starts_with("_Z") && !name.starts_with("_R") {
        Err(fmt::Error)
    } else if let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(out, "{rust:#}")
    } else if let Ok(cpp) = cpp_demangle::Symbol::new(name) {
        cpp.structured_demangle(&mut out, &DemangleOptions::new().no_return_type())
    } else {
        Err(fmt::Error)
    };
    if written.is_err() {
        return Cow::Borrowed(name);
    }
    // As `c++filt` and gdb spell it.
    let class = out.0.strip_prefix("{vtable(").and_then(|rest| rest.strip_suffix(")}"));
    Cow::Owned(class.map(|class| format!("vtable for {class}")).unwrap_or(out.0))
}

fn without_suffixes(symbol: &str) -> &str {
    let name = symbol.split('@').next().filter(|name| !name.is_empty()).unwrap_or(symbol);
    // Rust's older mangling has dots of its own, in pairs.
    let starts_mark = |&dot: &usize| {
        let word = name[dot + 1..].split('.').next().unwrap_or_default();
        dot > 0 && !name[..dot].ends_with('.') && CLONE_MARKS.contains(&word)
    };
    name.match_indices('.').map(|(dot, _)| dot).find(starts_mark).map_or(name, |dot| &name[..dot])
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_LENGTH {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_read_as_in_the_source() {
        for (symbol, expected) in [
            ("main", "main"),
            ("ZN3fooE", "ZN3fooE"),
            ("_Zbroken", "_Zbroken"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("grow.part.0.cold", "grow"),
            ("runtime.mallocgc", "runtime.mallocgc"),
            ("__GI___strdup", "__strdup"),
            ("_Znwm", "operator new(unsigned long)"),
            ("_ZN5cache5Table4growEi.isra.0", "cache::Table::grow(int)"),
            ("_Z4makeIiEPT_v", "make<int>()"),
            ("_ZTVN5cache5TableE", "vtable for cache::Table"),
            ("_ZN5alloc7raw_vec11finish_grow17h0123456789abcdefE.llvm.42", "alloc::raw_vec::finish_grow"),
            ("_ZN22_$LT$a..part..Part$GT$3new17h0123456789abcdefE", "<a::part::Part>::new"),
            ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
        ] {
            assert_eq!(demangle(symbol), expected);
        }
    }

    #[test]
    fn a_name_that_doubles_at_each_step_stays_mangled() {
        let steps = "0123456789ABCDEFGHIJKLMNOPQRSTUV".chars().map(|step| format!("S_IS{step}_S{step}_E"));
        let symbol = format!("_Z1f1AIiiE{}", steps.collect::<String>());
        assert_eq!(demangle(&symbol[..20]), "f(A<int, int>, A<A<int, int>, A<int, int> >)");
        assert_eq!(demangle(&symbol), symbol);
    }
}
