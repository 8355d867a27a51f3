//! Guesses whether Python code will do without the large libraries. A wrong guess costs only time.

/// The usual modules of Python's standard library.
const STANDARD: &str = "__future__ abc argparse array ast asyncio base64 binascii bisect builtins \
    calendar cmath codecs collections concurrent contextlib copy csv dataclasses datetime decimal \
    difflib doctest enum errno fnmatch fractions functools gc glob graphlib gzip hashlib heapq \
    hmac html http inspect io ipaddress itertools json locale logging math multiprocessing \
    numbers operator os pathlib pickle platform pprint queue random re resource secrets shlex \
    shutil signal socket sqlite3 statistics string struct subprocess sys tempfile textwrap \
    threading time timeit traceback types typing unicodedata unittest urllib uuid warnings \
    weakref xml zipfile zlib zoneinfo";

pub fn are_standard(code: &str) -> bool {
    let is_standard = |module: &str| {
        let package = module.trim_start().split([' ', '.', '#']).next();
        STANDARD.split(' ').any(|name| Some(name) == package)
    };
    let mut statements = code.split(['\n', '\r', ';']).filter(|it| it.contains("import"));
    statements.all(|statement| match statement.trim_start().split_once(' ') {
        Some(("import", modules)) => modules.split(',').all(is_standard),
        Some(("from", module)) => is_standard(module),
        Some(("#", _)) => true,
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_plain_imports_of_the_standard_library_count() {
        for (code, expected) in [
            ("1 + 1", true),
            ("import os.path, re as r\r\nfrom typing import List # important\n# import x", true),
            ("def f():\n    import math; return 1", true),
            ("import os, numpy", false),
            ("import os; from seaborn import lineplot", false),
            ("try: import scipy\nexcept ImportError: pass", false),
            ("__import__('pandas')", false),
        ] {
            assert_eq!(super::are_standard(code), expected, "{code}");
        }
    }
}
