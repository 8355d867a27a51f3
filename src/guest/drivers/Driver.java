// The Java driver, on the JShell API. The protocol is described in mod.rs.

import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.FileReader;
import java.io.PrintStream;
import java.lang.reflect.Field;
import java.lang.reflect.Proxy;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Comparator;
import java.util.HashMap;
import java.util.HashSet;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.SplittableRandom;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.regex.Pattern;
import jdk.jshell.DeclarationSnippet;
import jdk.jshell.Diag;
import jdk.jshell.EvalException;
import jdk.jshell.ExpressionSnippet;
import jdk.jshell.JShell;
import jdk.jshell.Snippet;
import jdk.jshell.SnippetEvent;
import jdk.jshell.SourceCodeAnalysis.Completeness;
import jdk.jshell.SourceCodeAnalysis.CompletionInfo;
import jdk.jshell.UnresolvedReferenceException;

public class Driver {
    private static final int MAX_TEXT = 2 << 20;
    private static final long LINGER_MS = 3000;
    private static final String THREADS_NOTE =
            "threads run only while the sandbox is awake; for work between calls, start a process";
    private static final String GENERATORS_NOTE = "Random objects that were made before the snapshot cannot be"
            + " reseeded, and draw the same numbers in every copy; make new ones";
    private static final Pattern UNSEEDED = Pattern.compile("\\bnew\\s+(java\\.util\\.)?(Splittable)?Random\\(\\s*\\)");
    private static final Pattern MAIN = Pattern.compile("\\bvoid\\s+main\\s*\\(\\s*(\\))?");
    private static final List<String> IMPORTS = List.of(
            "io", "math", "net", "nio.file", "time", "util", "util.concurrent", "util.function",
            "util.regex", "util.stream");

    /** Where a snippet starts. */
    private record Origin(String cell, long line) {}

    /** Ends a cell, with the text of its error. */
    private static final class Failure extends Exception {
        private static final long serialVersionUID = 1;

        Failure(String text) {
            super(text);
        }
    }

    // In this process, so that the cell's stdio, variables and exit are ours.
    private final JShell shell = JShell.builder().executionEngine("local").build();
    private final Map<String, Origin> origins = new HashMap<>();
    private volatile boolean running;
    private volatile boolean interrupted;
    private String value;

    public static void main(String[] arguments) throws Exception {
        Driver driver = new Driver();
        IMPORTS.forEach(name -> driver.shell.eval("import java." + name + ".*;"));
        // The compiler's first use takes a while, which is no part of any cell's time.
        driver.shell.eval(";{}");
        driver.catchInterrupts();
        var events = new PrintStream(new FileOutputStream("/proc/self/fd/62"), true, StandardCharsets.UTF_8);
        var requests = new BufferedReader(new FileReader("/proc/self/fd/63"));
        for (String line; (line = requests.readLine()) != null; ) {
            driver.serve(line.split(" "), events);
        }
    }

    /** By reflection, because naming the class makes the compiler print a warning. */
    private void catchInterrupts() throws ReflectiveOperationException {
        Class<?> signal = Class.forName("sun.misc.Signal");
        Class<?> handler = Class.forName("sun.misc.SignalHandler");
        Object stop = Proxy.newProxyInstance(null, new Class<?>[] {handler}, (proxy, method, given) -> {
            interrupted = true;
            // A stop that comes while the snippet is being compiled has no effect.
            while (running && interrupted) {
                shell.stop();
                Thread.sleep(20);
            }
            return null;
        });
        signal.getMethod("handle", signal, handler)
                .invoke(null, signal.getConstructor(String.class).newInstance("INT"), stop);
    }

    private void serve(String[] words, PrintStream events) throws Exception {
        Map<String, String> environment = environment();
        Map<String, String> earlier = new HashMap<>(environment);
        for (String word : List.of(words).subList(1, words.length)) {
            String[] parts = word.split("=", 2);
            environment.put(parts[0], new String(HexFormat.of().parseHex(parts[1]), StandardCharsets.UTF_8));
        }
        String error = null;
        List<String> notes = new ArrayList<>();
        String seed = environment.remove("CRYOBOX_RESEED");
        if (seed != null) {
            reseed(new SplittableRandom(Long.parseLong(seed)), notes);
        }
        boolean isNotebook = environment.remove("CRYOBOX_NOTEBOOK") != null;
        Map<String, String> properties = isNotebook ? addProperties(environment) : Map.of();
        interrupted = false;
        running = true;
        value = null;
        events.print("{\"cell\":" + words[0] + "}\n");
        try {
            Set<Thread> threads = threads();
            run("<cell " + words[0] + ">", Files.readString(Path.of("/proc/self/fd/61")));
            if (!await(threads, environment.containsKey("CRYOBOX_LAST_CELL"))) {
                notes.add(json(THREADS_NOTE));
            }
        } catch (Failure | RuntimeException failure) {
            error = failure instanceof Failure ? failure.getMessage() : failure.toString();
            value = null;
        }
        running = false;
        properties.forEach(System.getProperties()::remove);
        environment.keySet().retainAll(earlier.keySet());
        environment.putAll(earlier);
        System.out.flush();
        System.err.flush();
        events.print("{\"cell\":" + words[0] + ",\"finished\":{\"exit_code\":" + (error == null ? 0 : 1)
                + ",\"value\":" + json(value) + ",\"error\":" + json(error)
                + ",\"cut\":" + (String.valueOf(error == null ? value : error).length() > MAX_TEXT)
                + ",\"notes\":" + notes + "}}\n");
    }

    /** Makes each variable a system property, unless there is one of its name. Returns those added. */
    private static Map<String, String> addProperties(Map<String, String> variables) {
        Map<String, String> added = new HashMap<>(variables);
        added.keySet().removeIf(System.getProperties()::containsKey);
        System.getProperties().putAll(added);
        return added;
    }

    /** Reseeds the JDK's own generators, which code has no way to seed. */
    private void reseed(SplittableRandom seeds, List<String> notes) {
        try {
            for (String math : List.of("Math", "StrictMath")) {
                Class<?> holder = Class.forName("java.lang." + math + "$RandomNumberGeneratorHolder");
                ((Random) field(holder, "randomNumberGenerator").get(null)).setSeed(seeds.nextLong());
            }
            field(Collections.class, "r").set(null, new Random(seeds.nextLong()));
            ((AtomicLong) field(SplittableRandom.class, "defaultGen").get(null)).set(seeds.nextLong());
            ((AtomicLong) field(ThreadLocalRandom.class, "seeder").get(null)).set(seeds.nextLong());
            List<Thread> threads = new ArrayList<>(Thread.getAllStackTraces().keySet());
            threads.sort(Comparator.comparing(Thread::getName));
            for (Thread thread : threads) {
                field(Thread.class, "threadLocalRandomSeed").setLong(thread, seeds.nextLong());
            }
        } catch (ReflectiveOperationException | RuntimeException failure) {
            notes.add(json("some of Java's generators could not be reseeded (" + failure + "); use reset"));
        }
        if (shell.snippets().anyMatch(it -> it.kind().isPersistent() && UNSEEDED.matcher(it.source()).find())) {
            notes.add(json(GENERATORS_NOTE));
        }
    }

    private static Field field(Class<?> owner, String name) throws NoSuchFieldException {
        Field field = owner.getDeclaredField(name);
        field.setAccessible(true);
        return field;
    }

    /** The threads that would keep a program from ending. */
    private static Set<Thread> threads() {
        Thread[] all = new Thread[Thread.activeCount() + 16];
        Set<Thread> threads = new HashSet<>(Arrays.asList(all).subList(0, Thread.enumerate(all)));
        threads.removeIf(Thread::isDaemon);
        return threads;
    }

    /** Waits for the threads that the cell started. Returns whether they have ended. */
    private boolean await(Set<Thread> earlier, boolean isLast) throws InterruptedException {
        long until = isLast ? Long.MAX_VALUE : System.currentTimeMillis() + LINGER_MS;
        while (!earlier.containsAll(threads())) {
            if (interrupted || System.currentTimeMillis() > until) {
                return false;
            }
            Thread.sleep(1);
        }
        return true;
    }

    /** The map behind System.getenv, which Java gives no way to change. */
    @SuppressWarnings("unchecked")
    private static Map<String, String> environment() throws ReflectiveOperationException {
        return (Map<String, String>) field(System.getenv().getClass(), "m").get(System.getenv());
    }

    /** Runs each snippet in turn. A cell that is a whole program has its main called. */
    private void run(String cell, String source) throws Failure {
        String code = source.replaceFirst("(?m)^package [\\w.]+;", "");
        String main = null;
        List<Snippet> declarations = new ArrayList<>();
        boolean onlyDeclares = true;
        for (String rest = code.stripLeading(); !rest.isEmpty(); ) {
            CompletionInfo next = shell.sourceCodeAnalysis().analyzeCompletion(rest);
            if (next.completeness() == Completeness.EMPTY) {
                break;
            }
            boolean whole = next.completeness().isComplete();
            Origin origin = new Origin(cell, breaks(code, code.length() - rest.length()) + 1);
            Snippet snippet = evaluate(whole ? next.source() : rest, origin);
            rest = whole ? next.remaining().stripLeading() : "";
            if (snippet instanceof DeclarationSnippet declared) {
                declarations.add(declared);
                main = callOfMain(declared) == null ? main : callOfMain(declared);
            }
            onlyDeclares &= snippet == null || snippet.kind().isPersistent();
        }
        // JShell lets a declaration wait for names that it lacks, which would hide a misspelling.
        for (Snippet declared : declarations) {
            if (shell.status(declared).name().startsWith("RECOVERABLE")) {
                throw new Failure(diagnose(declared));
            }
        }
        if (main != null && onlyDeclares) {
            evaluate(main, null);
        }
    }

    private static String callOfMain(DeclarationSnippet declared) {
        var found = MAIN.matcher(declared.source().replaceAll("(?s)\"[^\"\n]*\"|//[^\n]*|/\\*.*?\\*/", ""));
        if (!found.find()) {
            return null;
        }
        String call = found.group(1) == null ? "main(new String[0]);" : "main();";
        if (declared.kind() != Snippet.Kind.TYPE_DECL) {
            return declared.name().equals("main") ? call : null;
        }
        boolean isStatic = Pattern.compile("static\\s+(\\w+\\s+)*void\\s+main").matcher(declared.source()).find();
        return (isStatic ? declared.name() : "new " + declared.name() + "()") + "." + call;
    }

    private Snippet evaluate(String source, Origin origin) throws Failure {
        Snippet evaluated = null;
        for (SnippetEvent event : interrupted ? List.<SnippetEvent>of() : shell.eval(source)) {
            if (event.causeSnippet() != null || interrupted) {
                continue;
            }
            evaluated = event.snippet();
            origins.put(evaluated.id(), origin);
            if (event.status() == Snippet.Status.REJECTED) {
                throw new Failure(diagnose(evaluated));
            }
            if (event.exception() instanceof UnresolvedReferenceException unresolved) {
                throw new Failure(diagnose(unresolved.getSnippet()));
            }
            if (event.exception() != null) {
                throw new Failure(describe(event.exception()));
            }
            boolean isExpression = evaluated instanceof ExpressionSnippet
                    || evaluated.subKind() == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND;
            value = isExpression ? event.value() : null;
        }
        if (interrupted) {
            throw new Failure("Interrupted");
        }
        return evaluated;
    }

    private String diagnose(Snippet snippet) {
        StringBuilder text = new StringBuilder();
        for (Diag problem : shell.diagnostics(snippet).filter(Diag::isError).toList()) {
            long line = breaks(snippet.source(), (int) Math.max(0, problem.getStartPosition()));
            text.append(place(origins.get(snippet.id()), line)).append(": error: ");
            text.append(problem.getMessage(Locale.ROOT)).append('\n');
            snippet.source().lines().skip(line).limit(1)
                    .forEach(shown -> text.append("    ").append(shown.strip()).append('\n'));
        }
        if (text.isEmpty() && snippet instanceof DeclarationSnippet declared) {
            text.append(place(origins.get(snippet.id()), 0)).append(": error: " + declared.name() + " needs ")
                    .append(shell.unresolvedDependencies(declared).toList());
        }
        return text.toString().strip();
    }

    /** The exception, with only the frames that are in cells. JShell names their files "#ID". */
    private String describe(Throwable thrown) {
        StringBuilder text = new StringBuilder(
                thrown instanceof EvalException inCell ? inCell.getExceptionClassName() : thrown.getClass().getName());
        text.append(thrown.getMessage() == null ? "" : ": " + thrown.getMessage());
        for (StackTraceElement frame : thrown.getStackTrace()) {
            Origin origin = origins.get(String.valueOf(frame.getFileName()).substring(1));
            if (origin != null) {
                text.append("\n    at ")
                        .append((frame.getMethodName() + " " + place(origin, frame.getLineNumber() - 1)).strip());
            }
        }
        return thrown.getCause() == null ? text.toString() : text + "\nCaused by: " + describe(thrown.getCause());
    }

    private static String place(Origin origin, long linesIn) {
        return origin == null ? "main" : origin.cell() + ":" + (origin.line() + linesIn);
    }

    private static long breaks(String text, int end) {
        return text.chars().limit(end).filter(character -> character == '\n').count();
    }

    private static String json(String text) {
        if (text == null) {
            return "null";
        }
        StringBuilder quoted = new StringBuilder("\"");
        text.chars().limit(MAX_TEXT).forEach(character -> quoted.append(
                character < ' ' || character == '"' || character == '\\'
                        ? String.format("\\u%04x", character)
                        : String.valueOf((char) character)));
        return quoted.append('"').toString();
    }
}
