import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.Properties;

/** Runs Debezium with the given properties, and appends each event to a file for its topic. */
public class Capture {
    public static void main(String[] arguments) throws Exception {
        Properties properties = new Properties();
        properties.load(new FileReader(arguments[0]));
        Path folder = Path.of(arguments[1]);
        DebeziumEngine.create(Json.class)
            .using(properties)
            .notifying(event -> append(folder, event))
            .using((isSuccess, message, error) -> {
                System.err.println(message);
                if (error != null) {
                    error.printStackTrace();
                }
                System.exit(1);
            })
            .build()
            .run();
    }

    private static void append(Path folder, ChangeEvent<String, String> event) {
        try {
            Files.writeString(
                folder.resolve(event.destination()),
                event.value() + "\n",
                StandardOpenOption.CREATE,
                StandardOpenOption.APPEND);
        } catch (java.io.IOException error) {
            throw new java.io.UncheckedIOException(error);
        }
    }
}
