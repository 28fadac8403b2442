import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.zip.Deflater;
import java.util.zip.Inflater;

/** Compresses and expands one reply at a time, each with new streams. It takes the orders that loop.c does. */
public class Zlib {
    static final byte[] reply = reply();
    static final byte[] packed = new byte[reply.length];
    static final byte[] unpacked = new byte[reply.length];

    static byte[] reply() {
        StringBuilder text = new StringBuilder();
        for (int record = 0; text.length() < 16 << 10; record++) {
            text.append("{\"id\":").append(record * 7919).append(",\"name\":\"user").append(record).append("\"},");
        }
        return text.toString().getBytes(StandardCharsets.UTF_8);
    }

    static void roundTrip() throws Exception {
        Deflater deflater = new Deflater();
        deflater.setInput(reply);
        deflater.finish();
        int length = deflater.deflate(packed);
        deflater.end();
        Inflater inflater = new Inflater();
        inflater.setInput(packed, 0, length);
        inflater.inflate(unpacked);
        inflater.end();
    }

    public static void main(String[] arguments) throws Exception {
        BufferedReader orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        System.out.println("ready");
        for (String order; (order = orders.readLine()) != null; ) {
            long start = System.nanoTime();
            long end = start + 1_000_000 * Long.parseLong(order.split(" ")[1]);
            long operations = 0;
            for (; System.nanoTime() < end; operations++) {
                roundTrip();
            }
            System.out.println("done " + operations + " " + (System.nanoTime() - start));
        }
    }
}
